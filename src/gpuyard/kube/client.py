"""The Kubernetes API, with its failures turned into messages."""

import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path

import httpx2
import yaml
from lightkube import ApiError, Client, ConfigError, KubeConfig
from lightkube.models.meta_v1 import ObjectMeta
from lightkube.resources.core_v1 import Node
from lightkube.types import PatchType

from gpuyard.kube.names import OWN_LABELS
from gpuyard.model.errors import GpuyardError

_FIELD_MANAGER = "gpuyard-agent"
_REMEDIES = {
    401: "check the kubeconfig's credentials",
    404: "`kubectl get nodes` lists their names",
}


class KubeError(GpuyardError):
    """The API server refused, or could not be reached."""


def open_client(kubeconfig: Path | None) -> Client:
    try:
        return Client(KubeConfig.from_file(kubeconfig) if kubeconfig else KubeConfig.from_env())
    except (ConfigError, OSError) as error:
        raise KubeError(f"can't use the kubeconfig: {error}; check --kubeconfig") from error
    # lightkube does not check a kubeconfig's shape, and fails in whatever way follows from it.
    except (yaml.YAMLError, AssertionError, AttributeError, KeyError, TypeError, ValueError) as error:
        raise KubeError(
            f"{kubeconfig or 'the default file'} is not a whole kubeconfig; check --kubeconfig"
        ) from error


class Cluster:
    def __init__(self, kubeconfig: Path | None) -> None:
        self._client = open_client(kubeconfig)

    def set_node_labels(self, name: str, labels: Mapping[str, str]) -> None:
        """Make `labels` this agent's whole set on the node.

        Server-side apply remembers whose each label is: those that the agent set before and leaves
        out now are removed, and those of others stay.
        """
        if not re.fullmatch(r"[a-z0-9]([-.a-z0-9]*[a-z0-9])?", name):
            raise KubeError(f"'{name}' is not a node's name; {_REMEDIES[404]}")
        with explained(f"label the node {name}", "the agent needs `get` and `patch` on nodes"):
            metadata = self._client.get(Node, name).metadata
            assert metadata is not None
            # Without the uid, applying to a node that has just been deleted would create it.
            wanted = Node(metadata=ObjectMeta(name=name, uid=metadata.uid, labels=dict(labels)))
            self._client.apply(wanted, field_manager=_FIELD_MANAGER, force=True)
            # gpuyard's own keys go whoever wrote them, as on a node that was restored from a backup.
            if stale := OWN_LABELS.intersection(metadata.labels or ()) - labels.keys():
                removal = {"metadata": {"labels": dict.fromkeys(stale)}}
                self._client.patch(Node, name, removal, patch_type=PatchType.MERGE)


@contextmanager
def explained(action: str, rights: str) -> Iterator[None]:
    try:
        yield
    except ApiError as error:
        remedy = {**_REMEDIES, 403: rights}.get(error.status.code or 0, "see the API server's log")
        raise KubeError(f"can't {action}: {error.status.message}; {remedy}") from error
    except (httpx2.HTTPError, httpx2.InvalidURL, ConfigError, ValueError) as error:
        raise KubeError(f"can't {action}: {error}; check the kubeconfig and the API server") from error
