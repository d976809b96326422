"""The server's own pods. It creates them, talks to them, and removes them with all that they use."""

import asyncio
import logging
from collections.abc import Callable, Coroutine
from contextlib import suppress

from gpuyard.common.background import start_background
from gpuyard.common.json_types import Json
from gpuyard.kube.api import CORE, DRA
from gpuyard.kube.client import KubeError
from gpuyard.kube.exec import Exec, PortForward
from gpuyard.kube.names import SERVER_LABEL
from gpuyard.runners.kubernetes.nodes.cache import ClusterCache
from gpuyard.runners.kubernetes.nodes.host import Host
from gpuyard.runners.kubernetes.pods.namespace_limits import NamespaceLimits
from gpuyard.runners.kubernetes.pods.shared_objects import SharedObjects
from gpuyard.runners.kubernetes.pods.status import PodStatus, read_status
from gpuyard.runners.kubernetes.worker.session import WorkerSession

log = logging.getLogger(__name__)

PULL_BYTES = 1 << 20
# A pod that takes longer than this to go is counted as a tenant of its node, and no longer waited for.
_LINGER_S = 5
_LEAVE_S, _CLOSE_S, _SWEEP_S = 1, 3, 60


class Pod:
    def __init__(self, manager: "PodManager", name: str, node: str | None) -> None:
        self.name, self.node, self.path = name, node, f"{manager.path}/{name}"
        self.status = PodStatus()
        self.is_deleted = self.may_exist = False
        self.known_faults = 0
        """Its node's `fault_count` when it was created."""
        self.last_result = ""
        self.has_calls = True
        """Its worker may have calls of `qrsh -inherit` that the server has not seen."""
        self.uses: list[tuple[SharedObjects, str]] = []
        self.on_change: Callable[[], None] = lambda: None
        self.on_client_wanted: Callable[[], None] = lambda: None
        self.unpacked: set[str] = set()
        """The archives that are known to be in its working folder."""
        self.removal: asyncio.Task[None] | None = None
        self.has_left = asyncio.Event()
        """It is set once the pod is removed, or lingers and counts as a tenant."""
        self._manager = manager
        self._session: WorkerSession | None = None

    @property
    def host(self) -> Host:
        return self._manager.cache.host(self.node or "")

    @property
    def is_fenced(self) -> bool:
        return bool(self.node and self.host.is_fenced)

    @property
    def is_unreachable(self) -> bool:
        return bool(self.node and self.host.is_unreachable)

    @property
    def may_have_bad_gpu(self) -> bool:
        """Whether a GPU of its node has failed since it was created. A kubelet does not tell which it has."""
        return self.host.fault_count > self.known_faults

    @property
    def has_stopped(self) -> bool:
        """Whether its processes have ended. On an unreachable node, deletion does not prove that."""
        return self.is_fenced or ((self.status.has_stopped or self.is_deleted) and not self.is_unreachable)

    async def ask(self, commands: str) -> bytes:
        if self.is_unreachable:
            raise KubeError(f"node {self.node} is unreachable")
        if not (self._session and self._session.is_open):
            self._session = WorkerSession(self._manager.api, self.path, self._on_notice, self._manager.term)
            self.has_calls = True
        return await self._session.ask(commands)

    def run(self, script: str, on_data: Callable[[int, bytes], None], terminal: bool = False) -> Exec:
        """Run a script over a connection of its own."""
        return Exec(self._manager.api, self.path, ["/bin/sh", "-c", script], on_data, terminal)

    def connect(self, port: int, on_data: Callable[[bytes], None]) -> PortForward:
        return PortForward(self._manager.api, self.path, port, on_data)

    async def pull(self, file: str, offset: int, most: int = PULL_BYTES) -> bytes:
        """Read one chunk of a file in the pod's scratch folder, starting at the offset."""
        start, _, data = (await self.ask(f"pull {file} {offset} {most}")).partition(b"\n")
        return data[offset - int(start) :] if start.isdigit() and len(start) < 20 else b""

    def _on_notice(self, line: str) -> None:
        kind, _, rest = line.partition(" ")
        self.last_result = rest if kind == "result" else self.last_result
        self.has_calls |= kind in ("calls", "")
        if kind == "client":
            self.on_client_wanted()
        if kind in ("result", "calls", ""):
            self.on_change()

    def changed(self) -> None:
        if self.has_stopped or self.is_unreachable:
            self.disconnect()
        self.on_change()

    def disconnect(self) -> None:
        if self._session:
            self._session.close("its pod has gone")

    async def stop_worker(self) -> None:
        """Tell the worker to exit. As process 1 it ignores TERM, and would wait out the grace period."""
        if self._session and self._session.is_open:
            with suppress(KubeError, TimeoutError):
                await asyncio.wait_for(self._session.ask("leave"), _LEAVE_S)
        self.disconnect()


class PodManager:
    def __init__(self, cache: ClusterCache, term: int = 0) -> None:
        self.term = term
        self.api, self.cache, namespace = cache.api, cache, cache.namespace
        self.path = f"{CORE}/namespaces/{namespace}/pods"
        self.secrets = SharedObjects(self.api, f"{CORE}/namespaces/{namespace}/secrets", cache.server)
        self.claims = SharedObjects(self.api, f"{DRA}/namespaces/{namespace}/resourceclaims", cache.server)
        self._removals: set[asyncio.Task[None]] = set()
        self.pods: dict[str, Pod] = {}
        self.on_found: Callable[[Pod], None] = lambda pod: None
        self.limits = NamespaceLimits(self.api, namespace)
        self._on_nodes: dict[str | None, set[Pod]] = {}
        cache.on_own_pod = self._pod_changed

    def add(self, name: str, node: str | None) -> Pod:
        pod = self.pods[name] = Pod(self, name, node)
        self._on_nodes.setdefault(node, set()).add(pod)
        return pod

    def adopt(self, name: str, node: str) -> Pod:
        """Return the pod that an earlier server created. It may have been deleted since."""
        if not (pod := self.pods.get(name)):
            pod = self.add(name, node)
            pod.is_deleted = pod.may_exist = True
        self._move(pod, node)
        return pod

    def share(self, pod: Pod, kind: SharedObjects, key: str, body: Json) -> str:
        pod.uses.append((kind, name := kind.take(key, body, pod.name)))
        return name

    def on_node(self, node: str) -> list[Pod]:
        return list(self._on_nodes.get(node, ()))

    async def ensure_used(self, pod: Pod) -> None:
        """See to it that the pod's Secret and claim exist."""
        for kind, name in pod.uses:
            await kind.ensure(name)

    async def create(self, pod: Pod, manifest: Json, memory_share: int = 0) -> None:
        """`memory_share` is the pod's memory limit, in bytes, where the namespace demands one."""
        await self.ensure_used(pod)
        own = {SERVER_LABEL: self.cache.server, "app.kubernetes.io/managed-by": "gpuyard"}
        metadata = {**manifest["metadata"], "name": pod.name, "labels": manifest["metadata"]["labels"] | own}
        (container,) = manifest["spec"]["containers"]
        pod.known_faults = pod.host.fault_count if pod.node else 0
        while not pod.may_exist:
            rules, resources = self.limits.rules, self.limits.fit(container["resources"], memory_share)
            spec = {**manifest["spec"], "containers": [{**container, "resources": resources}]}
            if first := spec.get("initContainers"):
                plain = {
                    kind: {name: text for name, text in resources[kind].items() if name in ("cpu", "memory")}
                    for kind in ("requests", "limits")
                }
                spec["initContainers"] = [{**each, "resources": plain} for each in first]
            pod.may_exist = True
            try:
                await self.api.create(self.path, {"metadata": metadata, "spec": spec})
            except KubeError as error:
                pod.may_exist = error.may_pass
                if not error.may_pass:
                    await self.limits.load()
                if error.may_pass or self.limits.rules == rules:
                    raise
        self.cache.pods.expect((self.cache.namespace, pod.name))

    def remove(self, pod: Pod) -> asyncio.Task[None]:
        """Start to remove the pod, and the objects that only it uses."""
        pod.removal = pod.removal or self._start_removal(self._remove(pod))
        return pod.removal

    def _start_removal(self, work: Coroutine[None, None, None]) -> asyncio.Task[None]:
        self._removals.add(task := start_background(work))
        task.add_done_callback(self._removals.discard)
        return task

    async def sweep(self) -> None:
        """Keep deleting the secrets and claims that no pod uses, and reading the namespace's limits."""
        while True:
            await self.limits.load()
            try:
                await self.secrets.sweep()
                if self.cache.has_dra:
                    await self.claims.sweep()
            except KubeError as error:
                log.log(logging.DEBUG if error.may_pass else logging.ERROR, "%s", error)
            await asyncio.sleep(_SWEEP_S)

    async def close(self) -> None:
        """Disconnect from all pods. The next server finishes the removals that take too long."""
        with suppress(TimeoutError):
            async with asyncio.timeout(_CLOSE_S):
                while self._removals:
                    await asyncio.wait(self._removals)
        for removal in self._removals:
            removal.cancel()
        for pod in self.pods.values():
            pod.disconnect()

    def _stop_waiting_for(self, pod: Pod) -> None:
        self.cache.count_as_tenant(pod.name)
        pod.has_left.set()

    async def _remove(self, pod: Pod) -> None:
        lingering = asyncio.get_running_loop().call_later(_LINGER_S, self._stop_waiting_for, pod)
        await pod.stop_worker()
        changed = asyncio.Event()
        pod.on_change = changed.set
        # With a grace period the record stays until the kubelet has let go of the GPUs.
        exists = pod.may_exist and await self.api.delete(pod.path, gracePeriodSeconds=1)
        while exists and not pod.is_deleted:
            if pod.is_fenced:
                await self.api.delete(pod.path, gracePeriodSeconds=0)
                break
            await changed.wait()
            changed.clear()
        while pod.is_unreachable and pod.may_exist:
            await changed.wait()
            changed.clear()
        lingering.cancel()
        pod.has_left.set()
        pod.is_deleted = True
        del self.pods[pod.name]
        self._unindex(pod)
        for kind, name in pod.uses:
            self._start_removal(kind.release(name, pod.name))

    def _unindex(self, pod: Pod) -> None:
        self._on_nodes[pod.node].discard(pod)
        if not self._on_nodes[pod.node]:
            del self._on_nodes[pod.node]

    def _move(self, pod: Pod, node: str) -> None:
        self._unindex(pod)
        pod.node = node
        self._on_nodes.setdefault(node, set()).add(pod)

    def _pod_changed(self, name: str, stored: Json | None) -> None:
        pod = self.pods.get(name)
        if stored:
            is_found, pod = not pod, pod or self._found(name, stored)
            pod.status = read_status(stored)
            if pod.status.node and pod.status.node != pod.node:
                self._move(pod, pod.status.node)
            if is_found:
                self.on_found(pod)
        elif pod:
            pod.is_deleted = True
        if pod:
            pod.changed()

    def _found(self, name: str, stored: Json) -> Pod:
        """Add a pod that an earlier server created, or whose creation was thought to have failed."""
        pod, spec = self.add(name, None), stored["spec"]
        pod.may_exist = True
        secrets = [each["secret"] for each in spec.get("volumes", ()) if each["name"] == "v0"]
        pod.uses += [(self.secrets, each["secretName"]) for each in secrets]
        pod.uses += [(self.claims, each["resourceClaimName"]) for each in spec.get("resourceClaims", ())[:1]]
        for kind, used in pod.uses:
            kind.adopt(used, name)
        return pod
