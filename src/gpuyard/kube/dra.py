"""Publishes a node's ResourceSlices and the driver's DeviceClass, and reads the claims on them."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, cast

from lightkube import ApiError, Client
from lightkube.resources.resource_v1 import DeviceClass, ResourceClaim, ResourceSlice

from gpuyard.kube.client import KubeError, explained
from gpuyard.kube.names import DRA_DRIVER

_SLICE_RIGHTS = "the agent needs `list`, `watch`, `create`, `update` and `delete` on resourceslices"
_DEVICES_PER_SLICE = 128
_WHOLE_GPUS = f'device.driver == "{DRA_DRIVER}" && device.attributes["{DRA_DRIVER}"].type == "gpu"'
_FORBIDDEN, _NOT_FOUND, _EXISTS = 403, 404, 409
_NO_DRA = "DRA needs Kubernetes 1.34 or later"


@dataclass(frozen=True)
class Allocated:
    """A device that the scheduler has allocated to one request of a claim."""

    request: str
    device: str
    is_admin: bool


def _slice(content: dict[str, Any]) -> ResourceSlice:
    return cast(ResourceSlice, ResourceSlice.from_dict(content))


class DraApi:
    def __init__(self, client: Client, node: str) -> None:
        self._client = client
        self._node = node
        self._selector: dict[str, Any] = {"spec.nodeName": node, "spec.driver": DRA_DRIVER}

    def publish(self, devices: Sequence[dict[str, Any]], node_uid: str, may_add: bool = True) -> None:
        """Make the node's slices list `devices`. The scheduler waits for all of a generation."""
        with explained("publish the node's devices", _SLICE_RIGHTS, missing=_NO_DRA):
            stored = [each.to_dict() for each in self._client.list(ResourceSlice, fields=self._selector)]
            stored.sort(key=lambda each: each["metadata"]["name"])
            stored_pools = [each["spec"]["pool"] for each in stored]
            pools = {(pool["generation"], pool["resourceSliceCount"]) for pool in stored_pools}
            generation = max(pools, default=(0, 0))[0]
            listed = [each["spec"].get("devices", []) for each in stored]
            names = {device["name"] for each in listed for device in each}
            devices = [each for each in devices if may_add or each["name"] in names]
            wanted = [
                devices[start : start + _DEVICES_PER_SLICE]
                for start in range(0, len(devices), _DEVICES_PER_SLICE)
            ]
            is_same = len(listed) == len(wanted) and all(each in listed for each in wanted)
            if is_same and pools <= {(generation, len(wanted))}:
                return
            owner = {"apiVersion": "v1", "kind": "Node", "name": self._node, "uid": node_uid}
            metadata = {
                "generateName": f"{self._node[:40].rstrip('.-')}-{DRA_DRIVER}-",
                "ownerReferences": [{**owner, "controller": True}],
            }
            pool = {"name": self._node, "generation": generation + 1, "resourceSliceCount": len(wanted)}
            for position, chunk in enumerate(wanted):
                spec = {"driver": DRA_DRIVER, "nodeName": self._node, "pool": pool, "devices": chunk}
                if position < len(stored):
                    self._client.replace(_slice({**stored[position], "spec": spec}))
                else:
                    self._client.create(_slice({"metadata": metadata, "spec": spec}))
            for each in stored[len(wanted) :]:
                self._client.delete(ResourceSlice, each["metadata"]["name"])

    def withdraw(self) -> None:
        """Delete the node's slices. A node that does not use DRA may lack the rights or the API."""
        try:
            self.publish([], "")
        except KubeError as error:
            if error.status not in (_FORBIDDEN, _NOT_FOUND):
                raise

    def changes(self) -> Iterator[object]:
        with explained("watch the node's devices", _SLICE_RIGHTS, missing=_NO_DRA):
            yield from self._client.watch(ResourceSlice, fields=self._selector)

    def offer_device_class(self) -> None:
        """Create the DeviceClass, if allowed. The Helm chart brings its own, and does not allow it."""
        wanted = {
            "metadata": {"name": DRA_DRIVER},
            "spec": {"selectors": [{"cel": {"expression": _WHOLE_GPUS}}]},
        }
        with explained("create the DeviceClass", "", missing=_NO_DRA):
            try:
                self._client.create(cast(DeviceClass, DeviceClass.from_dict(wanted)))
            except ApiError as error:
                if error.status.code not in (_FORBIDDEN, _EXISTS):
                    raise

    def allocation(self, namespace: str, name: str, uid: str) -> list[Allocated]:
        rights = "the agent needs `get` on resourceclaims"
        with explained(f"read the claim {namespace}/{name}", rights, missing="it has been deleted"):
            claim = self._client.get(ResourceClaim, name, namespace=namespace).to_dict()
        results = claim.get("status", {}).get("allocation", {}).get("devices", {}).get("results", [])
        own = [each for each in results if (each["driver"], each["pool"]) == (DRA_DRIVER, self._node)]
        if claim["metadata"]["uid"] != uid or not own:
            raise KubeError(f"the claim {namespace}/{name} no longer has a device on {self._node}")
        # A request with alternatives is reported as request/alternative, and containers name the first part.
        return [
            Allocated(each["request"].partition("/")[0], each["device"], bool(each.get("adminAccess")))
            for each in own
        ]
