"""Choosing where the parts of a cluster come from."""

from pathlib import Path

from gpuyard.bundle.contents import Bundle
from gpuyard.bundle.stored import open_bundle
from gpuyard.bundle.upstream import UpstreamBundle
from gpuyard.common.errors import RefusedError
from gpuyard.common.versions import is_within
from gpuyard.spec.schema import ClusterSpec


def choose_bundle(spec: ClusterSpec, file: Path | None, kubernetes: str | None = None) -> Bundle:
    """Return the verified bundle in `file`, or else upstream's parts, fetched at their first use."""
    if file is None:
        return UpstreamBundle(spec.mirrors, kubernetes)
    bundle = open_bundle(file)
    if kubernetes and not is_within(bundle.contents.kubernetes, kubernetes):
        raise RefusedError(
            f"{file} holds Kubernetes {bundle.contents.kubernetes}, and the cluster needs {kubernetes}; "
            "set kubernetes.version to the bundle's, or make another with `gpuyard bundle`"
        )
    return bundle
