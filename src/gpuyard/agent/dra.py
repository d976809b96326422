"""Serves the kubelet's DRA API. The CDI specs hold every device, so a claim is only checked and recorded."""

import logging
import threading
from collections.abc import Callable

import grpc

from gpuyard.agent import rpc
from gpuyard.agent.claims import ClaimStore, PreparedClaim, PreparedDevice
from gpuyard.agent.kubelet import Holding, Kubelet
from gpuyard.agent.notices import Notices
from gpuyard.agent.offer import Offer
from gpuyard.agent.protocols import dra_pb2 as api
from gpuyard.common.errors import GpuyardError, RefusedError
from gpuyard.kube.dra import Allocated, DraApi
from gpuyard.kube.names import DRA_DRIVER

log = logging.getLogger(__name__)


class DraPlugin:
    def __init__(
        self,
        node: str,
        cluster: DraApi,
        kubelet: Kubelet,
        store: ClaimStore,
        notices: Notices,
        offer: Callable[[], Offer],
    ) -> None:
        self._node = node
        self._cluster = cluster
        self._kubelet = kubelet
        self._store = store
        self._notices = notices
        self._offer = offer
        self._socket = kubelet.folder / f"plugins_registry/{DRA_DRIVER}-reg.sock"
        self._server: rpc.Server | None = None
        self._is_accepted = False
        self._lock = threading.Lock()

    @property
    def is_registered(self) -> bool:
        return bool(self._server and self._is_accepted)

    def holdings(self) -> list[Holding]:
        """Return the devices of prepared claims. The kubelet omits deleted pods, which may still run."""
        with self._lock:
            self._store.remove([uid for uid in self._store.by_uid if self._kubelet.has_forgotten(uid)])
        return [
            Holding(DRA_DRIVER, device.name, claim.namespace, "", "", claim.name)
            for claim in self._store.by_uid.values()
            for device in claim.devices
            if not device.is_admin
        ]

    def keep_serving(self, is_wanted: bool) -> None:
        """Serve while DRA is wanted or a claim is left, since a pod can end only once it is unprepared."""
        if not is_wanted and not self._store.by_uid:
            self.stop()
        elif not self._server or not self._server.has_its_socket:
            self.stop()
            if not self._socket.parent.is_dir():
                raise GpuyardError(f"waiting for the kubelet: there is no {self._socket.parent}")
            info = api.PluginInfo(type="DRAPlugin", name=DRA_DRIVER, versions=["v1.DRAPlugin"])
            registry = {
                "GetInfo": rpc.unary(lambda *_: info, api.Empty),
                "NotifyRegistrationStatus": rpc.unary(self._note_registration, api.RegistrationStatus),
            }
            claims = {
                "NodePrepareResources": rpc.unary(self._prepare_all, api.Claims),
                "NodeUnprepareResources": rpc.unary(self._unprepare_all, api.Claims),
            }
            services = {
                "pluginregistration.Registration": registry,
                "k8s.io.kubelet.pkg.apis.dra.v1.DRAPlugin": claims,
            }
            self._server = rpc.Server(self._socket, services)

    def stop(self) -> None:
        if self._server:
            self._server.stop()
            self._server, self._is_accepted = None, False

    def _note_registration(self, status: api.RegistrationStatus, _: grpc.ServicerContext) -> api.Empty:
        self._is_accepted = status.is_registered
        refusal = f"the kubelet did not register {DRA_DRIVER}: {status.error}; DRA needs Kubernetes 1.34"
        self._notices.warn("dra", None if status.is_registered else refusal)
        if status.is_registered:
            log.info("registered %s with the kubelet", DRA_DRIVER)
        return api.Empty()

    def _prepare_all(self, request: api.Claims, _: grpc.ServicerContext) -> api.Prepared:
        answer = api.Prepared()
        for claim in request.claims:
            result = answer.by_uid[claim.uid]
            try:
                for each in (self._store.by_uid.get(claim.uid) or self._prepare(claim)).devices:
                    result.devices.add(
                        requests=[each.request], pool=self._node, name=each.name, cdi_devices=[each.cdi_name]
                    )
            except (GpuyardError, OSError) as error:
                result.error = str(error)
        return answer

    def _prepare(self, claim: api.Claims.Claim) -> PreparedClaim:
        allocated = self._cluster.allocation(claim.namespace, claim.name, claim.uid)
        holdings = self._kubelet.holdings_before_new_pod()
        with self._lock:
            prepared = PreparedClaim(
                claim.namespace,
                claim.name,
                tuple(self._checked(claim.uid, each, holdings) for each in allocated),
            )
            self._store.add(claim.uid, prepared)
        return prepared

    def _checked(self, uid: str, allocated: Allocated, holdings: tuple[Holding, ...]) -> PreparedDevice:
        offer = self._offer()
        if refusal := offer.refusal(DRA_DRIVER, allocated.device, holdings):
            raise RefusedError(refusal)
        # The scheduler frees the device of a pod that is deleted by force, even before that has stopped.
        for other_uid, other in self._store.by_uid.items():
            holds_it = any(each.name == allocated.device and not each.is_admin for each in other.devices)
            if holds_it and other_uid != uid and not allocated.is_admin:
                raise RefusedError(
                    f"{allocated.device} is still in use by the claim {other.namespace}/{other.name}"
                )
        return PreparedDevice(
            allocated.request, allocated.device, offer.reading.cdi.names[allocated.device], allocated.is_admin
        )

    def _unprepare_all(self, request: api.Claims, _: grpc.ServicerContext) -> api.Unprepared:
        failure = ""
        try:
            with self._lock:
                self._store.remove([claim.uid for claim in request.claims])
        except (GpuyardError, OSError) as error:
            failure = str(error)
        return api.Unprepared(
            by_uid={claim.uid: api.Unprepared.Claim(error=failure) for claim in request.claims}
        )
