"""`LoadReporter`: samples the node's GPUs and the pods that hold them, and reports that to the cluster."""

import math
import os
import time
from collections import deque
from collections.abc import Callable, Mapping
from functools import partial

from lightkube import Client

from gpuyard.agent.kubelet import Kubelet
from gpuyard.agent.notices import Notices
from gpuyard.agent.offer import Offer
from gpuyard.agent.pod_parts import parts_held
from gpuyard.agent.pod_use import PodMeter
from gpuyard.common.sample_times import DEFAULT_SAMPLE_S, SAMPLES_IN_A_REPORT
from gpuyard.hardware.memory import memory_bytes
from gpuyard.hardware.sampling.attribution import attribute
from gpuyard.hardware.sampling.sampler import GpuSampler
from gpuyard.hardware.sampling.samples import Extras, GpuSample, GpuUse, HolderSample
from gpuyard.kube.load_report import QUIET_REPORT_S, HostLoad, LoadReport, send_report
from gpuyard.kube.node import OwnNode

# How often it looks for the queue's new pods.
_STEP_S = 2.0
_SHORTEST_REPORT_S = 1.0
# While the API server is away, so many samples of each pod are kept.
_MOST_UNSENT = 30


class LoadReporter:
    def __init__(
        self, client: Client, node: OwnNode, kubelet: Kubelet, snapshot: str | None, notices: Notices
    ) -> None:
        self._client, self._node, self._kubelet, self._notices = client, node, kubelet, notices
        self._sampler, self._meter = GpuSampler(snapshot), PodMeter()
        self.samples: Mapping[str, GpuSample] = {}
        """The GPUs' latest samples, by id."""
        self._unsent: dict[str, deque[HolderSample]] = {}
        self._asking: dict[str, float] = {}
        """The pods that ask to be sampled, each with its interval."""
        self._is_report_urgent = False
        self._interval_s, self._sampled_at, self._reported_at = DEFAULT_SAMPLE_S, -math.inf, -math.inf

    def run(self, offer: Callable[[], Offer]) -> None:
        while True:
            with self._notices.trying("load"):
                self.step(offer())
            due_in_s = self._sampled_at + self._interval_s - time.monotonic()
            time.sleep(min(due_in_s if due_in_s > 0 else self._interval_s, _STEP_S))

    def step(self, offer: Offer) -> None:
        self._meter.list_pods(offer.settings.runtime_socket)
        before = self._asking
        self._asking = {name: pod.sample_s for name, pod in self._meter.pods.items() if pod.sample_s}
        # A short job has figures only if it is sampled early, and its last ones should not wait.
        has_changed, now = self._asking.keys() != before.keys(), time.monotonic()
        self._is_report_urgent |= has_changed
        if has_changed or now >= self._sampled_at + self._interval_s:
            self._sampled_at = now
            self._sample(offer)
        pause_s = (SAMPLES_IN_A_REPORT - 0.5) * self._interval_s if self._unsent else QUIET_REPORT_S
        if now >= self._reported_at + max(0 if self._is_report_urgent else pause_s, _SHORTEST_REPORT_S):
            self._reported_at, self._is_report_urgent = now, False
            send_report(self._client, self._node.name, self._node.uid, self.report(offer))
            self._unsent = {}

    def _sample(self, offer: Offer) -> None:
        settings, meter, gpus = offer.settings, self._meter, offer.health.gpus
        fractions = {name: pod.fraction for name, pod in meter.pods.items() if pod.fraction}
        parts = parts_held(gpus, self._kubelet.holdings(), settings.shares, fractions) if gpus else {}
        uses: dict[str, list[GpuUse]] = {pod: [] for held in (self._asking, *parts.values()) for pod in held}
        intervals = [self._asking.get(pod, min(DEFAULT_SAMPLE_S, settings.interval)) for pod in uses]
        is_shared = any(list(pods.values()) != [1] for pods in parts.values())
        if settings.dcgm_names:
            intervals.append(settings.interval)
        self._interval_s = min(intervals, default=min(DEFAULT_SAMPLE_S, settings.interval))
        # Without them, the scan's figures are enough, and the driver is left free to be unloaded.
        is_needed = parts or settings.dcgm_names
        self.samples = self._sampler.read(gpus, Extras(is_shared, settings.dcgm_names)) if is_needed else {}
        if not parts:
            self._sampler.close()
        now = round(time.time(), 3)
        for gpu, pods in parts.items():
            for pod, use in attribute(
                gpu, self.samples.get(gpu), pods, partial(meter.pod_of, among=pods)
            ).items():
                uses[pod].append(use)
        for pod, own in uses.items():
            cores, memory_mib = meter.read(pod) if pod in self._asking else (None, None)
            self._unsent.setdefault(pod, deque(maxlen=_MOST_UNSENT)).append(
                HolderSample(now, own, cores, memory_mib)
            )
        oldest = now - _MOST_UNSENT * self._interval_s
        self._unsent = {pod: own for pod, own in self._unsent.items() if own[-1].time > oldest}

    def report(self, offer: Offer) -> LoadReport:
        memory = memory_bytes()
        loads = {gpu.id: gpu.view.load for gpu in offer.health.gpus if not offer.reading.stale_reason}
        loads |= {name: sample.load for name, sample in self.samples.items()}
        return LoadReport(
            time=time.time(),
            interval_s=self._interval_s,
            host=HostLoad(
                load=os.getloadavg()[1],
                used_memory_bytes=memory["MemTotal"] - memory["MemAvailable"],
                swap_bytes=memory["SwapTotal"],
                used_swap_bytes=memory["SwapTotal"] - memory["SwapFree"],
            ),
            gpus={name: (load.busy_percent, load.memory_used_mib) for name, load in loads.items()},
            pods={pod: list(samples) for pod, samples in self._unsent.items()},
        )
