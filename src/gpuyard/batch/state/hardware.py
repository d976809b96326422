"""Which attempts a GPU's fault ends or explains, and when a job is itself taken for the cause of faults."""

import math
from collections.abc import Iterator
from itertools import takewhile
from typing import NamedTuple

from gpuyard.batch.state.attempt import Attempt, Interruption
from gpuyard.batch.state.job import FaultRecord
from gpuyard.batch.state.nodes import whole_gpu
from gpuyard.batch.state.outcomes import asks_to_run_again
from gpuyard.common.json_types import Json
from gpuyard.common.text import listed
from gpuyard.jobs.types import ExitResult, TaskId
from gpuyard.scheduler.availability import GpuFault
from gpuyard.scheduler.cluster import Cluster
from gpuyard.scheduler.policy import HOUR_S

# The shell's statuses for a program that it can't run or find, which therefore has used no GPU.
_NOT_RUN = (126, 127)
_FAILING_S = 10
# A sound card fails far less often than this, so a job that has run so long is not what breaks them.
_INNOCENT_GPU_S = 500 * HOUR_S


class FaultRules(NamedTuple):
    wait_s: float = 0
    """How long after a task has failed a fault may still be reported that explains it."""
    most_cards: float = math.inf
    """A job is stopped once this many GPUs have failed under it, one after another."""


def gpu_address(gpu: Json) -> str:
    """The PCI address of an entry of `Attempt.gpus`, or of the GPU of which it is a part."""
    return str(gpu.get("address") or whole_gpu(gpu["id"]))


def may_be_hardware(attempt: Attempt, result: ExitResult) -> bool:
    """Whether the task has failed in a way that a GPU's fault could explain."""
    has_failed = result.state == "failed" and result.cause in (None, "lost")
    return has_failed and bool(attempt.gpus) and not (attempt.stop_signal or attempt.requeue_cause)


class FaultMatcher:
    """Compares attempts with the faults that their nodes have now. A faulty GPU gets no new attempt."""

    def __init__(self, cluster: Cluster, rules: FaultRules) -> None:
        self.rules = rules
        self.changed_nodes: set[str] = set()
        """The nodes whose attempts have yet to be compared with their faults."""
        self.waiting: dict[Attempt, float] = {}
        """The attempts that have failed, each with the time at which it counts as the job's own failure."""
        self._cluster = cluster
        self._failed_at: dict[str, float] = {}

    @property
    def next_deadline(self) -> float | None:
        return next(iter(self.waiting.values()), None)

    def interruption(self, attempt: Attempt, has_failed: bool) -> Interruption | None:
        """What a fault of its GPUs means for the attempt. A link that is down only explains a failure."""
        counts_links, found = has_failed and len(attempt.gpus) > 1, list[tuple[str, GpuFault]]()
        for gpu in attempt.gpus:
            node = self._cluster.nodes.get(gpu.get("node") or attempt.host_grants[0].node)
            for fault in node.gpu_faults if node else ():
                if node and fault.address == gpu_address(gpu) and (fault.is_fatal or counts_links):
                    found.append((f"GPU {fault.address} on {node.name}", fault))
        if not found:
            return None
        card, fault = max(found, key=lambda each: each[1].is_fatal)
        # What follows the semicolon is advice for the administrator.
        reason = f"hardware fault of {card}: {fault.text.partition('; ')[0]}"
        failed_card = card if fault.is_fatal else None
        return Interruption(cause="hardware", reason=reason, requeue=True, pause_s=0, card=failed_card)

    def must_wait(self, attempt: Attempt, result: ExitResult) -> bool:
        """Whether a fault that explains this end may be yet to come."""
        if not (self.rules.wait_s and may_be_hardware(attempt, result)):
            return False
        is_explained = result.cause or result.exit_status in _NOT_RUN or asks_to_run_again(attempt, result)
        return not (is_explained or self.interruption(attempt, True))

    def keeps_resources(self, attempt: Attempt, now: float) -> bool:
        """A suspect GPU gets no other task. That would only slow an owner whose tasks fail by themselves."""
        return now > self._failed_at.get(attempt.job.owner, -math.inf) + _FAILING_S

    def note_own_failure(self, attempt: Attempt, now: float) -> None:
        self._failed_at[attempt.job.owner] = now

    def settled(self, now: float) -> list[Attempt]:
        """The waiting attempts of which it is now known whether a fault has made them fail."""
        if self.changed_nodes:
            return [each for each, due in self.waiting.items() if due <= now or self.interruption(each, True)]
        return list(takewhile(lambda each: self.waiting[each] <= now, self.waiting))

    def take_suspects(self) -> Iterator[TaskId]:
        """The tasks on the nodes that have changed, each once."""
        nodes, self.changed_nodes = sorted(self.changed_nodes), set()
        return iter({task: None for node in nodes for task in self._cluster.grants_on(node)})

    def count(self, attempt: Attempt, result: ExitResult, gpu_s: float, now: float) -> str | None:
        """Add an ended attempt to its job's record. Returns why the job must not go on, if so."""
        job, cause = attempt.job, attempt.interruption if result.cause == "hardware" else None
        if not (job.faults or cause):
            return None
        record = job.faults = job.faults or FaultRecord(runs=0, reason="", cards=[], counted_at=0, gpu_s=0)
        record["gpu_s"] += gpu_s
        if record["gpu_s"] >= _INNOCENT_GPU_S:
            record["cards"], record["gpu_s"] = [], 0
        if not cause:
            return None
        record["runs"], record["reason"] = record["runs"] + 1, cause["reason"]
        # One fault of a host can end many tasks of an array. A card that fails again is itself to blame.
        is_next = attempt.allocation.start >= record["counted_at"]
        if is_next and cause["card"] and cause["card"] not in record["cards"]:
            record["cards"], record["counted_at"] = [*record["cards"], cause["card"]], now
        if len(cards := record["cards"]) < self.rules.most_cards:
            return None
        return f"it is stopped, because {listed(cards)} failed under it one after another"
