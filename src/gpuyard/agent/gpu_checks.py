"""Runs a small kernel on the GPUs of each pod that asks for it, before the queue gives that pod its task."""

import logging
from collections import defaultdict
from collections.abc import Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress

from gpuyard.agent.kubelet import Holding
from gpuyard.agent.offer import Offer
from gpuyard.common.errors import GpuyardError
from gpuyard.common.text import printable
from gpuyard.hardware.inventory import MAX_GPUS, Fault, Gpu
from gpuyard.health.monitor import HealthMonitor
from gpuyard.health.record import FAILED_CHECK
from gpuyard.kube.gpu_checks import FAILED, NOT_RUN, PASSED, asks_for_check, format_answers, parse_answers
from gpuyard.kube.node import Condition
from gpuyard.repair.cases import Failure
from gpuyard.repair.holders import holders_of
from gpuyard.repair.proof import prove

log = logging.getLogger(__name__)

# CUDA's errors for a GPU that is full, or that another process has to itself.
_IN_USE = ("error 2 ", "error 46 ")


def _check(gpu: Gpu, holdings: Sequence[Holding], is_simulated: bool) -> Failure | None:
    """A failure that is final says nothing about the GPU."""
    if is_simulated:
        return Failure("it is simulated", is_final=True)
    if gpu.view.partition_mode == "MIG" or len({each.pod for each in holdings if each.pod}) > 1:
        return Failure("it is shared", is_final=True)
    if any(holder.must_be_awaited for holder in holders_of([gpu])):
        return Failure("it is in use", is_final=True)
    failure = prove(gpu, tests_memory=False)
    if failure and any(error in failure.text for error in _IN_USE):
        return failure._replace(is_final=True)
    return failure


class GpuChecks:
    def __init__(self, is_simulated: bool, stored: Condition | None) -> None:
        """`stored` has an earlier agent's answers. Those pods may have begun their tasks since."""
        self._is_simulated = is_simulated
        self._answers = parse_answers(stored.message if stored else "")
        self._running: dict[str, dict[str, Future[Failure | None]]] = {}
        self._threads = ThreadPoolExecutor(MAX_GPUS, "check")

    @property
    def condition(self) -> Condition | None:
        if not self._answers:
            return None
        has_failed = any(each.startswith(FAILED) for each in self._answers.values())
        status, reason = ("False", "CheckFailed") if has_failed else ("True", "Checked")
        return Condition(status, reason, format_answers(self._answers))

    def start_due(self, offer: Offer) -> None:
        """Begin the checks of new pods, and forget the pods that have gone."""
        asking = defaultdict[str, list[Gpu]](list)
        for gpu in offer.health.gpus:
            for pod in filter(asks_for_check, {each.pod for each in offer.holdings.get(gpu.id, ())}):
                asking[pod].append(gpu)
        self._answers = {pod: answer for pod, answer in self._answers.items() if pod in asking}
        for pod in asking.keys() - self._answers.keys() - self._running.keys():
            self._running[pod] = {
                gpu.id: self._threads.submit(_check, gpu, offer.holdings[gpu.id], self._is_simulated)
                for gpu in asking[pod]
            }

    def conclude(self, health: HealthMonitor) -> None:
        """Take the results of the checks that have ended, and give each GPU that has failed its fault."""
        for pod in [pod for pod, checks in self._running.items() if all(map(Future.done, checks.values()))]:
            results = {address: check.result() for address, check in self._running.pop(pod).items()}
            failures = {address: each for address, each in results.items() if each}
            faulty = {address: each for address, each in failures.items() if not each.is_final}
            # If the record can't be written, the answer alone still keeps the job from those GPUs.
            with suppress(GpuyardError, OSError):
                if faulty:
                    _record(health, faulty)
            details = "; ".join(f"GPU {gpu}: {each.text}" for gpu, each in (faulty or failures).items())
            answer = f"{FAILED if faulty else NOT_RUN}: {printable(details)}" if failures else PASSED
            log.info("the check for the pod %s: %s", pod, answer)
            self._answers[pod] = answer


def _record(health: HealthMonitor, failures: dict[str, Failure]) -> None:
    with health.editing() as record:
        for address, failure in failures.items():
            text = f"it failed the check before a job: {failure.text}; reset it, then `gpuyard gpu enable` it"
            record.boot.logged.setdefault(address, Fault(FAILED_CHECK, text))
