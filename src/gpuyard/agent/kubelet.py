"""Asks the kubelet which pod holds which device, and which other plugins serve GPUs."""

import re
import time
from collections.abc import Mapping, Set
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from gpuyard.agent import rpc
from gpuyard.agent.protocols import podresources_pb2 as api

DEVICE_PLUGINS = "device-plugins"

_USUAL_FOLDER = Path("/var/lib/kubelet")
_SERVICE = "/v1.PodResourcesLister"
_GPU_RESOURCE = re.compile(
    r"(?:(nvidia)\.com/(?:gpu|mig-.+)(?:\.shared)?|(amd)\.com/(?:gpu|[a-z]px_nps\d)|gpu\.(intel)\.com/(?:i915|xe))"
)
# The vendors' plugins use the same device ids as the agent, so only their sockets tell them from it.
_VENDORS_SOCKETS = {
    DEVICE_PLUGINS: {
        r"nvidia-(.+)\.sock": r"nvidia.com/\1",
        r"amd\.com_(.+)": r"amd.com/\1",
        r"gpu\.intel\.com-(.+)\.sock": r"gpu.intel.com/\1",
    },
    "plugins_registry": {r"(gpu\.(?:nvidia|amd|intel)\.com)(?:-.+)?\.sock": r"\1"},
}
# After a restart of the kubelet, another plugin needs a moment to come back.
_OTHER_PLUGIN_GRACE_S = 10
_ADMISSION_S = 2


@dataclass(frozen=True)
class Holding:
    """A device that a container, or a DRA claim, holds."""

    resource: str
    """The extended resource, or the DRA driver."""
    device_id: str
    namespace: str
    pod: str
    container: str
    claim: str = ""
    """The claim's name, where the pod is not known."""

    @property
    def holder(self) -> str:
        return f"{self.namespace}/{self.pod}" if self.pod else f"the claim {self.namespace}/{self.claim}"


def vendor_of(resource: str) -> str | None:
    found = _GPU_RESOURCE.fullmatch(resource) or re.fullmatch(r"gpu\.(nvidia|amd|intel)\.com", resource)
    return next(filter(None, found.groups())) if found else None


class Kubelet:
    """The node's kubelet. While it does not answer, its last answers are used."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self._socket = folder / "pod-resources/kubelet.sock"
        self._holdings: tuple[Holding, ...] = ()
        self._others_seen_at: dict[str, float] = {}
        self._admitting_until = 0.0

    @property
    def is_admitting(self) -> bool:
        """A pod has just asked for devices, and is about to show among the holdings."""
        return time.monotonic() < self._admitting_until

    def holdings_before_new_pod(self) -> tuple[Holding, ...]:
        self._admitting_until = time.monotonic() + _ADMISSION_S
        return self.holdings()

    def plugin_folder(self, name: str) -> Path:
        """Return a plugin folder. The kubelet keeps device-plugins in its usual place despite --root-dir."""
        is_elsewhere = (
            name == DEVICE_PLUGINS and self._socket.parent.is_dir() and not (self.folder / name).is_dir()
        )
        return (_USUAL_FOLDER if is_elsewhere else self.folder) / name

    @property
    def started_at(self) -> float:
        _, modified_ns = rpc.identity(self.plugin_folder(DEVICE_PLUGINS) / "kubelet.sock") or (0, 0)
        return modified_ns / 1e9

    def holdings(self) -> tuple[Holding, ...]:
        with suppress(rpc.RpcError):
            pods = rpc.call(self._socket, f"{_SERVICE}/List", api.Empty(), api.Pods).pods
            found = (
                Holding(resource, device_id, pod.namespace, pod.name, container.name)
                for pod in pods
                for container in pod.containers
                for resource, device_id in (
                    *((each.resource, device_id) for each in container.devices for device_id in each.ids),
                    *((each.driver, each.name) for claim in container.claims for each in claim.devices),
                )
            )
            self._holdings = tuple(sorted(set(found), key=str))
        return self._holdings

    def other_plugins(self, own_ids: Mapping[str, Set[str]]) -> frozenset[str]:
        """Return the GPU resources and DRA drivers that others serve. `own_ids` are the agent's devices."""
        now = time.monotonic()
        seen = self._served_by_vendors()
        try:
            healthy = rpc.call(
                self._socket, f"{_SERVICE}/GetAllocatableResources", api.Empty(), api.Allocatable
            )
            seen |= {
                each.resource
                for each in healthy.devices
                if not set(each.ids) <= own_ids.get(each.resource, set())
            }
        except rpc.RpcError:
            seen |= self._others_seen_at.keys()
        recent = {name: at for name, at in self._others_seen_at.items() if now < at + _OTHER_PLUGIN_GRACE_S}
        self._others_seen_at = recent | {name: now for name in seen if vendor_of(name)}
        return frozenset(self._others_seen_at)

    def _served_by_vendors(self) -> set[str]:
        return {
            found.expand(resource)
            for folder, patterns in _VENDORS_SOCKETS.items()
            for socket in self.plugin_folder(folder).glob("*")
            for pattern, resource in patterns.items()
            if (found := re.fullmatch(pattern, socket.name)) and rpc.is_served(socket)
        }

    def has_forgotten(self, claim_uid: str) -> bool:
        """Return whether the kubelet's state lacks the claim, which is there as long as it is prepared."""
        try:
            return claim_uid.encode() not in (self.folder / "dra_manager_state").read_bytes()
        except OSError:
            return False
