"""Finds out whether the container runtime supports CDI. One that does not silently gives a pod no GPU."""

import json
import posixpath
from dataclasses import dataclass
from pathlib import Path

from gpuyard.agent import rpc
from gpuyard.agent.protocols import cri_pb2 as api
from gpuyard.common import paths
from gpuyard.common.versions import parse_version

# A distribution's own runtime comes before the system's, which may be there for Docker alone.
_SOCKETS = (
    "/run/k3s/containerd/containerd.sock",
    "/run/k0s/containerd.sock",
    "/var/snap/microk8s/common/run/containerd.sock",
    "/var/vcap/sys/run/containerd/containerd.sock",
    "/run/crio/crio.sock",
    "/run/cri-dockerd.sock",
    "/run/containerd/containerd.sock",
)
SERVICE = "/runtime.v1.RuntimeService"
# The first to take CDI devices from the kubelet.
_FIRST_RELEASES = {"containerd": "1.7.2", "cri-o": "1.28"}
_USUAL_FOLDERS = ["/etc/cdi", "/var/run/cdi"]


@dataclass(frozen=True)
class Runtime:
    cdi_problem: str | None
    takes_groups: bool = False
    """Whether a spec may have `additionalGids`. A field that a runtime does not know voids the whole file."""


UNKNOWN = Runtime("no container runtime answers; set runtime_socket")


def sockets(named: str | None) -> list[Path]:
    return [path for path in map(paths.on_host, [named] if named else _SOCKETS) if path.is_socket()]


def ask_runtime(named: str | None, cdi_dir: str) -> Runtime | None:
    for socket in sockets(named):
        try:
            version = rpc.call(socket, f"{SERVICE}/Version", api.Empty(), api.Version)
            status = rpc.call(socket, f"{SERVICE}/Status", api.StatusRequest(verbose=True), api.Status)
        except rpc.RpcError:
            continue
        return _describe(version, status, cdi_dir)
    return None


def _describe(version: api.Version, status: api.Status, cdi_dir: str) -> Runtime:
    title, release = f"{version.runtime} {version.release}", parse_version(version.release.removeprefix("v"))
    first = _FIRST_RELEASES.get(version.runtime)
    if not first or release < parse_version(first):
        return Runtime(f"{title} takes no CDI devices; use containerd 1.7.2, CRI-O 1.28 or later")
    config = json.loads(status.info.get("config", "{}"))
    if config.get("enableCDI") is False:
        return Runtime(f"{title} has CDI off; set enable_cdi = true in its config, as `gpuyard apply` does")
    if _real(cdi_dir) not in map(_real, config.get("cdiSpecDirs", _USUAL_FOLDERS) or ()):
        return Runtime(f"{title} does not read CDI specs from {cdi_dir}; add that to its cdi_spec_dirs")
    return Runtime(None, takes_groups=version.runtime == "containerd" and release >= (2,))


def _real(folder: str) -> str:
    return posixpath.normpath(folder).replace("/var/run/", "/run/", 1)
