"""Serves the kubelet's device plugin API for one resource."""

import logging
import threading
import time
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

import grpc

from gpuyard.agent import rpc
from gpuyard.agent.cdi import host_nodes
from gpuyard.agent.devices import Device
from gpuyard.agent.kubelet import DEVICE_PLUGINS, Kubelet
from gpuyard.agent.offer import Offer
from gpuyard.agent.preference import preferred
from gpuyard.agent.protocols import deviceplugin_pb2 as api
from gpuyard.catalog.vendors import COMPUTE_DRIVERS
from gpuyard.common.errors import GpuyardError
from gpuyard.kube.names import ADDRESSES_VARIABLE, SHARED

log = logging.getLogger(__name__)

_API_VERSION = "v1beta1"
_OPTIONS = api.Options(offers_preferred_allocation=True)
_WATCH_EXPECTED_S = 10


class DevicePlugin:
    def __init__(self, resource: str, kubelet: Kubelet, offer: Offer) -> None:
        self._resource = resource
        self._kubelet = kubelet
        self._offer = offer
        self._changed = threading.Condition()
        self._server: rpc.Server | None = None
        self._registered_with: rpc.FileIdentity = None
        self._registered_at = 0.0
        self._watchers = 0

    @property
    def _kubelet_socket(self) -> Path:
        return self._kubelet.plugin_folder(DEVICE_PLUGINS) / "kubelet.sock"

    @property
    def _socket(self) -> Path:
        return self._kubelet_socket.with_name(f"gpuyard-{self._resource.replace('/', '-')}.sock")

    def update(self, offer: Offer) -> None:
        self._offer = offer
        self._wake_watchers()

    def _wake_watchers(self) -> None:
        with self._changed:
            self._changed.notify_all()

    @property
    def is_registered(self) -> bool:
        """Whether the kubelet knows this plugin. At a restart it forgets all, and deletes their sockets."""
        return bool(
            self._server
            and self._server.has_its_socket
            and self._registered_with
            and self._registered_with == rpc.identity(self._kubelet_socket)
            and (self._watchers or time.monotonic() < self._registered_at + _WATCH_EXPECTED_S)
        )

    def register(self) -> None:
        self.stop()
        if (kubelet := rpc.identity(self._kubelet_socket)) is None:
            raise GpuyardError(f"waiting for the kubelet: there is no {self._kubelet_socket}")
        methods = {
            "GetDevicePluginOptions": rpc.unary(lambda *_: _OPTIONS, api.Empty),
            "ListAndWatch": rpc.stream(self._list_and_watch, api.Empty),
            "GetPreferredAllocation": rpc.unary(self._prefer, api.PreferenceRequest),
            "Allocate": rpc.unary(self._allocate, api.DeviceSets),
        }
        self._server = rpc.Server(self._socket, {f"{_API_VERSION}.DevicePlugin": methods})
        registration = api.Registration(
            version=_API_VERSION, socket_name=self._socket.name, resource=self._resource, options=_OPTIONS
        )
        try:
            rpc.call(self._kubelet_socket, f"/{_API_VERSION}.Registration/Register", registration, api.Empty)
        except rpc.RpcError as error:
            raise GpuyardError(f"the kubelet did not register {self._resource}: {error}") from error
        self._registered_with, self._registered_at = kubelet, time.monotonic()
        log.info("registered %s with the kubelet", self._resource)

    def stop(self) -> None:
        self._registered_with = None
        if self._server:
            self._server.stop()
            self._server = None

    def _devices(self, offer: Offer) -> dict[str, Device]:
        return {device.kubelet_id: device for device in offer.devices if device.resource == self._resource}

    def _list_and_watch(self, _: api.Empty, context: grpc.ServicerContext) -> Iterator[api.DeviceList]:
        def leave() -> None:
            with self._changed:
                self._watchers -= 1
                self._changed.notify_all()

        with self._changed:
            if context.add_callback(leave):
                self._watchers += 1
        sent = None
        while True:
            with self._changed:
                while context.is_active() and (listing := self._listing()) == sent:
                    self._changed.wait()
            if not context.is_active():
                return
            sent = listing
            yield listing

    def _listing(self) -> api.DeviceList:
        listing = api.DeviceList()
        for device in listable(self._devices(self._offer).values()):
            entry = listing.devices.add(
                id=device.kubelet_id, health="Unhealthy" if device.withheld else "Healthy"
            )
            if (numa_node := device.unit.gpu.numa_node) is not None:
                entry.topology.nodes.add(id=numa_node)
        return listing

    def _prefer(self, request: api.PreferenceRequest, _: grpc.ServicerContext) -> api.DeviceSets:
        offer = self._offer
        answer = api.DeviceSets()
        for container in request.containers:
            available = set(container.available)
            free = [
                each
                for each in self._devices(offer).values()
                if each.kubelet_id in available and not each.withheld
            ]
            links = offer.reading.scan.inventory.links
            answer.containers.add(ids=preferred(free, container.required, container.count, links))
        return answer

    def _allocate(self, request: api.DeviceSets, context: grpc.ServicerContext) -> api.Allocation:
        offer, holdings = self._offer, self._kubelet.holdings_before_new_pod()
        answer = api.Allocation()
        for container in request.containers:
            if self._resource.endswith(SHARED) and len(container.ids) > 1:
                reason = f"more shares of {self._resource} would give a container no more time; ask for 1"
                context.abort(grpc.StatusCode.INVALID_ARGUMENT, reason)
            for device_id in container.ids:
                if refusal := offer.refusal(self._resource, device_id, holdings):
                    context.abort(grpc.StatusCode.FAILED_PRECONDITION, refusal)
            answer.containers.append(grant([self._devices(offer)[each] for each in container.ids], offer))
        return answer


def listable(devices: Iterable[Device]) -> list[Device]:
    """Return the devices that count as the node's capacity, which a card kept for a VM does not."""
    return [each for each in devices if each.unit.gpu.driver in COMPUTE_DRIVERS[each.unit.gpu.vendor]]


def grant(devices: Sequence[Device], offer: Offer) -> api.Allocation.Container:
    """Build a container's allocation: CDI names, and nodes and a variable for runtimes that drop those."""
    given = api.Allocation.Container()
    units = [device.unit for device in devices]
    given.environment[ADDRESSES_VARIABLE] = ",".join(unit.gpu.id for unit in units)
    nodes: dict[str, str] = {}
    for unit in units:
        nodes |= host_nodes(unit, offer.reading.scan.dev_folder)
    for path, source in nodes.items():
        given.device_nodes.add(container_path=path, host_path=source, permissions="rw")
    if uuids := [
        unit.plugin_device_id for unit in units if unit.gpu.vendor == "nvidia" and unit.gpu.view.uuid
    ]:
        # NVIDIA's container runtime adds the driver's libraries when it sees this; its CDI spec overrides it.
        given.environment["NVIDIA_VISIBLE_DEVICES"] = ",".join(uuids)
    cdi = offer.reading.cdi
    if cdi.is_written and all(unit.dra_name in cdi.names for unit in units):
        for unit in units:
            given.cdi_devices.add(name=cdi.names[unit.dra_name])
    else:
        # A runtime that does not trust the variable, which an image can set too, takes these in its place.
        for uuid in uuids:
            path = f"/var/run/nvidia-container-devices/{uuid}"
            given.mounts.add(container_path=path, host_path="/dev/null", read_only=True)
    return given
