"""Applying a platform's plan."""

from collections.abc import Collection, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import groupby
from typing import Literal

from gpuyard.common.errors import GpuyardError, RefusedError
from gpuyard.common.files import try_lock
from gpuyard.platforms.errors import ServiceError
from gpuyard.platforms.idempotency import record_path
from gpuyard.platforms.interface import Consent, Node, PlanRequest, PlatformPlan, Stage
from gpuyard.platforms.proof import Proof
from gpuyard.platforms.workloads import Workloads
from gpuyard.spec.schema import ClusterSpec


@dataclass(frozen=True)
class Outcome:
    state: Literal["done", "failed", "held", "skipped"]
    detail: str | None = None


@contextmanager
def apply_lock(spec: ClusterSpec) -> Iterator[None]:
    """Refuse a second apply of the same cluster, since both would create the machines that are missing."""
    subject = f"{spec.name} on {spec.platform}"
    path = record_path(subject).with_suffix(".lock")
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.open("w") as file:
        if not try_lock(file.fileno()):
            raise RefusedError(f"another apply is working on {subject}; wait for it to end")
        yield


class Applier:
    """Makes a plan's changes. Those that stop machines come last, once the new ones have shown their GPUs."""

    def __init__(
        self, request: PlanRequest, plan: PlatformPlan, workloads: Workloads, at_once: int, force: bool
    ) -> None:
        self._request, self._plan, self._workloads = request, plan, workloads
        self._at_once, self._force, self._report = at_once, force, request.retries.report
        self._outcomes: dict[int, Outcome] = {}
        self._proof = Proof(workloads, self._report)

    def apply(self, consents: Collection[Consent]) -> list[Outcome]:
        """Return the outcome of each change."""
        changes, outcomes = self._plan.changes, self._outcomes
        stopping_states = ("failed", "held") if self._plan.is_sequential else ("failed",)
        for batch in _batches(self._plan):
            is_stopped = any(outcome.state in stopping_states for outcome in outcomes.values())
            for number in batch:
                if changes[number].is_held(consents):
                    outcomes[number] = Outcome("held", f"it needs --{changes[number].needs}")
                elif is_stopped:
                    outcomes[number] = Outcome("skipped", "an earlier change was not made")
            with self._failing(*batch):
                self._run_batch(self._open(batch))
        has_removed = any(changes[number].stops and each.state == "done" for number, each in outcomes.items())
        is_all_done = all(each.state == "done" for each in outcomes.values())
        if has_removed and self._plan.after_removals:
            self._plan.after_removals(is_all_done)
        is_partial = self._plan.is_partial or self._request.selected_pools
        if is_all_done and not is_partial:
            try:
                self._workloads.reopen()
            except GpuyardError as error:
                self._report(f"note: the queue was not checked for nodes that are left drained: {error}")
        return [outcomes[number] for number in range(len(changes))]

    def _open(self, numbers: Iterable[int]) -> list[int]:
        return [number for number in numbers if number not in self._outcomes]

    @contextmanager
    def _failing(self, *numbers: int) -> Iterator[None]:
        """Record the block's error as the outcome of those of these changes that have none yet."""
        try:
            yield
        except GpuyardError as error:
            for number in self._open(numbers):
                self._outcomes[number] = Outcome("failed", str(error))
                self._report(f"{self._plan.changes[number].subject}: failed")

    def _run_batch(self, batch: list[int]) -> None:
        changes = self._plan.changes
        if any(changes[number].stops for number in batch):
            self._workloads.refresh()
        pruning = [number for number in batch if changes[number].needs == "prune"]
        with self._failing(*pruning):
            self._prove([node for number in pruning for node in self._stopped_by(number)])
        stopped = {}
        for number in self._open(batch):
            self._report(f"{changes[number].subject}: {changes[number].title}")
            with self._failing(number):
                if start := changes[number].start:
                    start()
                stopped[number] = self._stopped_by(number)
                if changes[number].is_move:
                    self._prove(stopped[number])
        self._drain_and_finish({number: stopped[number] for number in self._open(batch)})

    def _stopped_by(self, number: int) -> list[Node]:
        stops = self._plan.changes[number].stops
        return list(stops(self._workloads.busyness)) if stops else []

    def _prove(self, old: list[Node]) -> None:
        """Wait until every pool's GPUs are offered and have run a kernel, if the old ones could take work."""
        if self._force or not any(map(self._workloads.knows, old)):
            return
        leaving = {node.name for node in old}

        def obstacle() -> str | None:
            self._workloads.refresh()
            for name, pool in self._request.pools.items():
                least = pool.nodes or len(pool.tke.existing)
                if least and pool.gpu and name in self._plan.nodes:
                    nodes = [each for each in self._plan.nodes[name]() if each.name not in leaving]
                    why = self._workloads.unproven(nodes, least, pool.gpus_per_node or 1, old)
                    if why := why or self._proof.awaited(nodes, pool):
                        return f"the GPUs of {name}: {why}"
            return None

        with self._proof:
            self._request.retries.wait_out(
                obstacle, "no old machine was touched; fix that or lower the pool's nodes, and apply again"
            )

    def _drain_and_finish(self, stopped: dict[int, list[Node]]) -> None:
        """Delete the machines as they become empty, a few at a time, and finish each change after its own."""
        waiting = {number: list(nodes) for number, nodes in stopped.items()}
        ready: list[tuple[int, Node]] = []

        def obstacle() -> str | None:
            left = [(number, node) for number in self._open(waiting) for node in waiting[number]]
            self._workloads.refresh()
            # At each look, since someone may have resumed a node meanwhile.
            self._workloads.close(node for _, node in left)
            self._workloads.refresh()
            jobs = {node.name: None if self._force else self._workloads.jobs_on(node) for _, node in left}
            empty = [(number, node) for number, node in left if not jobs[node.name]]
            turn = [(number, node) for number, node in empty if node.delete][: self._at_once]
            pods = {node.name: None if self._force else self._workloads.evict(node) for _, node in turn}
            ready[:] = [each for each in turn if not pods[each[1].name]]
            ready.extend(each for each in empty if not each[1].delete)
            return None if ready else next(filter(None, (*pods.values(), *jobs.values())))

        while True:
            for number in (each for each in self._open(waiting) if not waiting[each]):
                self._finish(number, [node for node in stopped[number] if not node.delete])
            if not self._open(waiting):
                return
            try:
                self._request.retries.wait_out(
                    obstacle, "the machines stay drained; apply again, or add --force to end what runs there"
                )
            except ServiceError:
                self._workloads.uncordon(node for nodes in waiting.values() for node in nodes)
                raise
            self._delete(ready)
            for number, node in ready:
                waiting[number].remove(node)

    def _delete(self, nodes: list[tuple[int, Node]]) -> None:
        waits = []
        for number, node in nodes:
            if node.delete:
                self._report(f"{node.name}: deleting")
                with self._failing(number):
                    waits.append((number, node, node.delete()))
        for number, node, wait in waits:
            with self._failing(number):
                wait()
                self._workloads.note_deleted(node)

    def _finish(self, number: int, drained: list[Node]) -> None:
        change = self._plan.changes[number]
        with self._failing(number):
            if change.finish:
                change.finish()
            self._outcomes[number] = Outcome("done")
            self._report(f"{change.subject}: done ({len(self._outcomes)} of {len(self._plan.changes)})")
            if change.needs == "prune":
                for node in drained:
                    self._workloads.note_deleted(node)
            elif drained:
                self._workloads.reopen(drained)


def _batches(plan: PlatformPlan) -> list[list[int]]:
    """Group the changes that run together. Removals go last, once their replacements exist."""

    def staged(stage: Stage) -> list[int]:
        return [number for number, change in enumerate(plan.changes) if change.stage == stage]

    def singly(stage: Stage) -> list[list[int]]:
        return [[number] for number in staged(stage)]

    numbers = staged("pools")
    last = [each for each in numbers if plan.changes[each].is_removal]
    if plan.is_sequential:
        groups = [list(group) for _, group in groupby(numbers, lambda each: -1 if each in last else each)]
        last = groups.pop() if groups and groups[-1][0] in last else []
    else:
        groups = [[each for each in numbers if each not in last]]
    return [*singly("infrastructure"), *groups, *singly("cluster"), last, *singly("cleanup")]
