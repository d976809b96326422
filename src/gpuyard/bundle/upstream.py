"""The parts of a cluster as their makers publish them, fetched at their first use and kept in the cache."""

import hashlib
import posixpath
import shutil
import tarfile
import tomllib
from collections.abc import Iterable, Sequence
from functools import partial
from pathlib import Path
from urllib.parse import quote

from gpuyard.bundle.cache import cache_folder, cached
from gpuyard.bundle.contents import (
    CNI_PLUGINS,
    GO_ARCHITECTURES,
    HELM,
    KUBERNETES_PROGRAMS,
    PROGRAMS,
    Bundle,
    Contents,
    Say,
)
from gpuyard.bundle.download import download, published_checksum
from gpuyard.bundle.oci import Image, write_image
from gpuyard.bundle.own_images import BASE_IMAGE, OwnImages
from gpuyard.bundle.registry import Reference, pull_image
from gpuyard.common.errors import GpuyardError, RefusedError
from gpuyard.common.parallel import in_parallel
from gpuyard.common.text import listed
from gpuyard.spec.schema import Mirrors

RELEASES = tomllib.loads(Path(__file__).with_name("releases.toml").read_text(encoding="utf-8"))

_AT_ONCE = 4


class UpstreamBundle(Bundle):
    architectures = tuple(GO_ARCHITECTURES)

    def __init__(self, mirrors: Mirrors, kubernetes: str | None, extra_images: Sequence[str] = ()) -> None:
        self._mirrors = mirrors
        self._pull = partial(pull_image, mirrors=mirrors.registries)
        self.own_images = OwnImages(BASE_IMAGE, partial(self._pull, BASE_IMAGE))
        version = kubernetes or RELEASES["default_kubernetes"]
        minor = ".".join(version.split(".")[:2])
        if not (release := RELEASES["kubernetes"].get(minor)):
            raise RefusedError(
                f"this gpuyard installs Kubernetes {listed(RELEASES['kubernetes'], 'or')}, "
                f"and not {version}; change kubernetes.version, or upgrade gpuyard"
            )
        self.contents = Contents(
            kubernetes=release["patch"] if version == minor else version,
            containerd=RELEASES["containerd"]["version"],
            runc=RELEASES["runc"]["version"],
            cni_plugins=RELEASES["cni_plugins"]["version"],
            helm=RELEASES["helm"],
            image_repository="registry.k8s.io",
            etcd_tag=release["etcd"],
            coredns_tag=release["coredns"],
            pause_tag=release["pause"],
            gpuyard_image=self.own_images.gpuyard_name,
            job_image=self.own_images.job_name,
            extra_images=tuple(dict.fromkeys(str(Reference.parse(name)) for name in extra_images)),
        )

    def check(self, architecture: str) -> None:
        if architecture not in self.architectures:
            raise RefusedError(
                f"gpuyard installs Kubernetes on {listed(self.architectures)}, not {architecture}"
            )

    def fetch(self, architectures: Iterable[str], say: Say) -> None:
        contents = self.contents
        # Parts that share a download are in one group, so that it is made once.
        own = (contents.gpuyard_image, contents.job_image)
        groups = [PROGRAMS, own, *((name,) for name in contents.images if name not in own)]

        def gather(architecture: str, group: Sequence[str]) -> None:
            for name in group:
                (self.program if group is PROGRAMS else self.image)(name, architecture)

        for architecture in sorted(set(architectures)):
            say(
                f"Gathering Kubernetes {contents.kubernetes}, containerd, Helm and {len(contents.images)} "
                f"images for {architecture} in {cache_folder()}; the first time, that takes some minutes"
            )
            in_parallel(partial(gather, architecture), groups, _AT_ONCE)
        self.helm()

    def program(self, name: str, architecture: str) -> Path:
        self.check(architecture)
        path, member, release = self._locate(name, GO_ARCHITECTURES[architecture])

        def write(file: Path) -> None:
            checksum = RELEASES[release][architecture] if release else published_checksum(f"{path}.sha256")
            _copy(download(path, checksum), member, file)
            file.chmod(0o755)

        version = getattr(self.contents, release or (HELM if name == HELM else "kubernetes"))
        return cached(f"programs/{architecture}/{name}-{version}/{name}", write)

    def _locate(self, name: str, machine: str) -> tuple[str, str | None, str | None]:
        """Return a program's URL, its path in that download, and the table that has the checksums."""
        contents, github = self.contents, self._mirrors.github.rstrip("/")
        if name in KUBERNETES_PROGRAMS:
            root = self._mirrors.kubernetes.rstrip("/")
            return f"{root}/release/v{contents.kubernetes}/bin/linux/{machine}/{name}", None, None
        if name == HELM:
            file = f"helm-v{contents.helm}-linux-{machine}.tar.gz"
            return f"{self._mirrors.helm.rstrip('/')}/{file}", f"linux-{machine}/helm", None
        if name in CNI_PLUGINS:
            file = f"v{contents.cni_plugins}/cni-plugins-linux-{machine}-v{contents.cni_plugins}.tgz"
            return f"{github}/containernetworking/plugins/releases/download/{file}", name, "cni_plugins"
        if name == "runc":
            file = f"v{contents.runc}/runc.{machine}"
            return f"{github}/opencontainers/runc/releases/download/{file}", None, "runc"
        # The other build needs a newer C library than RHEL 8 and 9 have.
        file = f"v{contents.containerd}/containerd-static-{contents.containerd}-linux-{machine}.tar.gz"
        return f"{github}/containerd/containerd/releases/download/{file}", f"bin/{name}", "containerd"

    def image(self, name: str, architecture: str) -> Path:
        self.check(architecture)

        def write(file: Path) -> None:
            if name == self.contents.gpuyard_image:
                self.own_images.write_gpuyard_image(file, architecture)
            elif name == self.contents.job_image:
                self.own_images.write_job_image(file, architecture)
            else:
                write_image(file, name, self._pull(name, architecture))

        # A user's tag may have moved since it was last pulled.
        state = _digest_of(self._pull(name, architecture)) if name in self.contents.extra_images else ""
        return cached(f"images/{architecture}/{quote(name, safe='')}{state}.tar", write)


def _digest_of(image: Image) -> str:
    parts = [image.settings, [layer.digest for layer in image.layers]]
    return f"-{hashlib.sha256(repr(parts).encode()).hexdigest()[:16]}"


def _copy(source: Path, member: str | None, target: Path) -> None:
    if member is None:
        shutil.copyfile(source, target)
        return
    with tarfile.open(source) as archive, target.open("wb") as copy:
        entry = next((each for each in archive if posixpath.normpath(each.name) == member), None)
        if not (content := entry and archive.extractfile(entry)):
            raise GpuyardError(f"the download has no {member}; check the mirror that it came from")
        shutil.copyfileobj(content, copy)
