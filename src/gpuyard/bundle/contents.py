"""What a bundle holds, wherever its parts come from."""

import platform
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import NamedTuple

from pydantic import BaseModel, ConfigDict

from gpuyard.common.errors import RefusedError
from gpuyard.common.text import listed

KUBERNETES_PROGRAMS = ("kubeadm", "kubelet", "kubectl")
RUNTIME_PROGRAMS = ("containerd", "containerd-shim-runc-v2", "ctr", "runc")
CNI_PLUGINS = ("bridge", "host-local", "loopback", "portmap")
HELM = "helm"
PROGRAMS = (*KUBERNETES_PROGRAMS, *RUNTIME_PROGRAMS, *CNI_PLUGINS, HELM)

GO_ARCHITECTURES = {"x86_64": "amd64", "aarch64": "arm64"}
"""By the name that `uname -m` gives, the name that images and upstream's downloads use."""

Say = Callable[[str], None]


class Contents(BaseModel):
    """The versions and names of a bundle's parts."""

    model_config = ConfigDict(frozen=True)

    kubernetes: str
    containerd: str
    runc: str
    cni_plugins: str
    helm: str
    image_repository: str
    etcd_tag: str
    coredns_tag: str
    pause_tag: str
    gpuyard_image: str
    job_image: str
    extra_images: tuple[str, ...] = ()

    @property
    def pause_image(self) -> str:
        return f"{self.image_repository}/pause:{self.pause_tag}"

    @property
    def control_plane_images(self) -> tuple[str, ...]:
        servers = ("kube-apiserver", "kube-controller-manager", "kube-scheduler")
        names = (*(f"{name}:v{self.kubernetes}" for name in servers), f"etcd:{self.etcd_tag}")
        return tuple(f"{self.image_repository}/{name}" for name in names)

    @property
    def node_images(self) -> tuple[str, ...]:
        # kubeadm looks for CoreDNS in a folder of its own only in its default registry.
        coredns = "coredns/coredns" if self.image_repository == "registry.k8s.io" else "coredns"
        return (
            self.pause_image,
            f"{self.image_repository}/kube-proxy:v{self.kubernetes}",
            f"{self.image_repository}/{coredns}:{self.coredns_tag}",
            self.gpuyard_image,
            self.job_image,
            *self.extra_images,
        )

    @property
    def images(self) -> tuple[str, ...]:
        return (*self.control_plane_images, *self.node_images)


class HostKind(NamedTuple):
    """Hosts that take the same packages."""

    system: str
    """Such as `debian-13`."""
    architecture: str


PackageSets = Mapping[HostKind, Path]
"""For each kind of host, a tar archive of a package repository."""


class Bundle(ABC):
    contents: Contents
    architectures: tuple[str, ...]
    packages: PackageSets | None = None
    """None if the hosts are to use their own package sources."""

    @abstractmethod
    def program(self, name: str, architecture: str) -> Path:
        """Return one of `PROGRAMS`, as an executable file on this machine."""

    @abstractmethod
    def image(self, name: str, architecture: str) -> Path:
        """Return one of the contents' images, as an OCI archive on this machine."""

    def helm(self) -> Path:
        return self.program(HELM, platform.machine())

    def check(self, architecture: str) -> None:
        if architecture not in self.architectures:
            raise RefusedError(
                f"the bundle is for {listed(self.architectures)}, and not for {architecture}; "
                "make one for these hosts with `gpuyard bundle`"
            )

    def fetch(self, architectures: Iterable[str], say: Say) -> None:
        """Make sure that every part is on this machine."""
        for architecture in architectures:
            self.check(architecture)
        self.helm()
