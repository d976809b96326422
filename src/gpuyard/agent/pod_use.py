"""`PodMeter`: asks the container runtime which pods run here, and what CPU time and memory they use."""

import math
import re
import time
from collections.abc import Collection
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from gpuyard.agent import rpc, runtime
from gpuyard.agent.protocols import cri_pods_pb2 as api
from gpuyard.common import paths
from gpuyard.common.units import MIB
from gpuyard.hardware.numbers import measure
from gpuyard.kube.load_report import FRACTION_ANNOTATION, SAMPLE_ANNOTATION

# Any pod can have the annotation.
_SHORTEST_SAMPLE_S = 0.2
_POD_IN_CGROUP = re.compile(r"[/-]pod([0-9a-f_-]{32,36})")


class RunningPod(NamedTuple):
    id: str
    uid: str
    sample_s: float | None
    fraction: float | None


class PodMeter:
    def __init__(self) -> None:
        self.pods: dict[str, RunningPod] = {}
        """By `NAMESPACE/NAME`. It is empty if no runtime answers."""
        self._socket = Path()
        self._last: dict[str, tuple[float, float]] = {}

    def list_pods(self, named_socket: str | None) -> None:
        self.pods = {}
        for self._socket in runtime.sockets(named_socket):
            with suppress(rpc.RpcError):
                listed = rpc.call(
                    self._socket, f"{runtime.SERVICE}/ListPodSandbox", api.PodsRequest(), api.Pods
                )
                self.pods = {
                    f"{each.metadata.namespace}/{each.metadata.name}": _running_pod(each)
                    for each in listed.pods
                    if not each.state
                }
                break
        ids = {pod.id for pod in self.pods.values()}
        self._last = {key: last for key, last in self._last.items() if key in ids}

    def read(self, name: str) -> tuple[float | None, float | None]:
        """Return the cores that the pod has used since its last reading, and its memory in MiB."""
        request = api.UsesRequest(filter=api.UsesFilter(pod_id=(pod := self.pods[name]).id))
        try:
            listed = rpc.call(
                self._socket, f"{runtime.SERVICE}/ListContainerStats", request, api.Uses
            ).containers
        except rpc.RpcError:
            return None, None
        if not (used := [each for each in listed if each.cpu.HasField("amount")]):
            return None, None
        now, cpu_s = time.monotonic(), sum(each.cpu.amount.value for each in used) / 1e9
        then, cpu_s_then = self._last.get(pod.id, (math.inf, 0))
        self._last[pod.id] = now, cpu_s
        cores = round(max(0, cpu_s - cpu_s_then) / (now - then), 3) if now > then else None
        return cores, round(sum(each.memory.amount.value for each in used) / MIB, 1) or None

    def pod_of(self, pid: int, among: Collection[str]) -> str | None:
        """`pid` is the host's."""
        with suppress(OSError):
            if found := _POD_IN_CGROUP.search(
                paths.on_host(f"/proc/{pid}/cgroup").read_text(errors="replace")
            ):
                # systemd's names have underscores in place of the uid's dashes.
                uid = found[1].replace("_", "-")
                return next(
                    (name for name in among if name in self.pods and self.pods[name].uid == uid), None
                )
        return None


def _running_pod(pod: api.Pod) -> RunningPod:
    sample_s, fraction = (
        measure(pod.annotations.get(key)) for key in (SAMPLE_ANNOTATION, FRACTION_ANNOTATION)
    )
    return RunningPod(
        pod.id,
        pod.metadata.uid,
        None if sample_s is None else max(sample_s, _SHORTEST_SAMPLE_S),
        fraction if fraction and 0 < fraction < 1 else None,
    )
