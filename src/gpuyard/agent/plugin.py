"""The kubelet's device plugin API, for one resource."""

import logging
import threading
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import grpc

from gpuyard.agent import deviceplugin_pb2 as api
from gpuyard.agent.offers import SHARED_NODES, Offer
from gpuyard.hardware.inventory import Gpu
from gpuyard.hardware.selection import best_connected
from gpuyard.model.errors import GpuyardError

log = logging.getLogger(__name__)

_API_VERSION = "v1beta1"
_OPTIONS = api.Options(offers_preferred_allocation=True)
_REGISTER_TIMEOUT_S = 5
_WORKERS = 8

FileIdentity = tuple[int, int] | None


class DevicePlugin:
    def __init__(self, resource: str, folder: Path, dev_folder: Path | None) -> None:
        self._resource = resource
        self._socket = folder / f"gpuyard-{resource.replace('/', '-')}.sock"
        self._kubelet_socket = folder / "kubelet.sock"
        self._dev_folder = dev_folder
        self._offer = Offer()
        self._changed = threading.Condition()
        self._server: grpc.Server | None = None
        self._registered: tuple[FileIdentity, FileIdentity] | None = None

    def update(self, offer: Offer) -> None:
        self._offer = offer
        self._wake_watchers()

    def _wake_watchers(self) -> None:
        with self._changed:
            self._changed.notify_all()

    def keep_registered(self) -> None:
        """A kubelet that restarts forgets its plugins, deletes their sockets and makes its own anew."""
        kubelet = _identity(self._kubelet_socket)
        if self._registered == (kubelet, _identity(self._socket)):
            return
        self.stop()
        if kubelet is None:
            raise GpuyardError(f"waiting for the kubelet: there is no {self._kubelet_socket}")
        self._serve()
        served = _identity(self._socket)
        self._register()
        self._registered = (kubelet, served)
        log.info("registered %s with the kubelet", self._resource)

    def stop(self) -> None:
        self._registered = None
        if self._server:
            self._server.stop(grace=None).wait()
            self._server = None

    def _serve(self) -> None:
        unary, encode = grpc.unary_unary_rpc_method_handler, lambda message: message.SerializeToString()
        handlers: dict[str, grpc.RpcMethodHandler[Any, Any]] = {
            "GetDevicePluginOptions": unary(lambda *_: _OPTIONS, api.Empty.FromString, encode),
            "ListAndWatch": grpc.unary_stream_rpc_method_handler(
                self._list_and_watch, api.Empty.FromString, encode
            ),
            "GetPreferredAllocation": unary(self._prefer, api.PreferenceRequest.FromString, encode),
            "Allocate": unary(self._allocate, api.DeviceSets.FromString, encode),
        }
        service = grpc.method_handlers_generic_handler(f"{_API_VERSION}.DevicePlugin", handlers)
        server = grpc.server(ThreadPoolExecutor(_WORKERS), [service])
        try:
            self._socket.unlink(missing_ok=True)
            server.add_insecure_port(f"unix:{self._socket}")
        except (OSError, RuntimeError) as error:
            raise GpuyardError(f"can't serve on {self._socket}; run the agent as root") from error
        server.start()
        self._server = server

    def _register(self) -> None:
        registration = api.Registration(
            version=_API_VERSION, socket_name=self._socket.name, resource=self._resource, options=_OPTIONS
        )
        # A shared connection pool would keep waiting out its backoff from while the kubelet was down.
        with grpc.insecure_channel(
            f"unix:{self._kubelet_socket}", [("grpc.use_local_subchannel_pool", 1)]
        ) as channel:
            register = channel.unary_unary(
                f"/{_API_VERSION}.Registration/Register",
                api.Registration.SerializeToString,
                api.Empty.FromString,
            )
            try:
                register(registration, timeout=_REGISTER_TIMEOUT_S)
            except grpc.RpcError as error:
                raise GpuyardError(
                    f"the kubelet did not register {self._resource}: {error.details()}"
                ) from error

    def _list_and_watch(self, _: api.Empty, context: grpc.ServicerContext) -> Iterator[api.DeviceList]:
        context.add_callback(self._wake_watchers)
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
        for device_id, gpu in self._offer.gpus.items():
            device = listing.devices.add(id=device_id, health="Healthy")
            if gpu.numa_node is not None:
                device.topology.nodes.add(id=gpu.numa_node)
        return listing

    def _prefer(self, request: api.PreferenceRequest, _: grpc.ServicerContext) -> api.DeviceSets:
        offer = self._offer
        answer = api.DeviceSets()
        for container in request.containers:
            free = {
                gpu.id: device_id for device_id, gpu in offer.gpus.items() if device_id in container.available
            }
            required = [gpu_id for gpu_id, device_id in free.items() if device_id in container.required]
            # With no preference, the kubelet chooses by itself.
            possible = len(required) <= container.count <= len(free)
            chosen = best_connected(list(free), container.count, offer.links, required) if possible else []
            answer.containers.add(ids=[free[gpu_id] for gpu_id in chosen])
        return answer

    def _allocate(self, request: api.DeviceSets, context: grpc.ServicerContext) -> api.Allocation:
        offered = self._offer.gpus
        answer = api.Allocation()
        for container in request.containers:
            if unknown := [device_id for device_id in container.ids if device_id not in offered]:
                context.abort(
                    grpc.StatusCode.NOT_FOUND, f"{self._resource} does not offer {', '.join(unknown)}"
                )
            answer.containers.append(self._grant([offered[device_id] for device_id in container.ids]))
        return answer

    def _grant(self, gpus: Sequence[Gpu]) -> api.Allocation.Container:
        grant = api.Allocation.Container()
        nodes = dict.fromkeys(
            node for gpu in gpus for node in (*SHARED_NODES[gpu.vendor], *gpu.view.device_nodes)
        )
        for node in nodes:
            if self._dev_folder and (path := self._dev_folder / node).is_char_device():
                grant.device_nodes.add(
                    container_path=f"/dev/{node}", host_path=str(path.resolve()), permissions="rw"
                )
        if uuids := [gpu.view.uuid for gpu in gpus if gpu.vendor == "nvidia" and gpu.view.uuid]:
            # NVIDIA's container runtime adds the driver's libraries when it sees this.
            grant.environment["NVIDIA_VISIBLE_DEVICES"] = ",".join(uuids)
        return grant


def _identity(path: Path) -> FileIdentity:
    """A new file may get its predecessor's inode, but not its time."""
    try:
        status = path.stat()
    except OSError:
        return None
    return status.st_ino, status.st_mtime_ns
