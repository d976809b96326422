"""What runs on a platform's machines, as the queue and Kubernetes see it."""

from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING

from gpuyard.common.json_types import Json
from gpuyard.common.retry import Retrier
from gpuyard.common.text import counted, listed
from gpuyard.platforms.interface import Node
from gpuyard.platforms.retries import RetryPolicy

if TYPE_CHECKING:
    from gpuyard.kube.drain import Nodes

Queue = Callable[[str, str, object], Json]
"""Sends a method, a path and a body to the queue's API."""

_DRAINED = ("draining", "drained")
# Kubernetes takes about a minute to notice that a machine is gone.
_NOTICE_S = 120


class Workloads:
    """The queue and the cluster, either of which may be absent. `refresh` reads the queue's nodes."""

    def __init__(
        self, spec_name: str, find_queue: Callable[[], Queue | None], kubeconfig: Path | None
    ) -> None:
        self._find_queue, self._kubeconfig = find_queue, kubeconfig
        # By this reason, a later apply tells its own drains from a manager's.
        self._reason = f"gpuyard apply is changing the pools of {spec_name}"
        self._statuses: dict[str, Json] = {}
        self._deleted: set[str] = set()
        self._cordoned: dict[str, str] = {}

    @cached_property
    def queue(self) -> Queue | None:
        return self._find_queue()

    @cached_property
    def _cluster(self) -> "Nodes | None":
        from gpuyard.kube.drain import Nodes  # Most plans need no Kubernetes client, which is slow to import.

        return Nodes(self._kubeconfig) if self._kubeconfig else None

    @property
    def is_visible(self) -> bool:
        return bool(self._kubeconfig or self.queue)

    def refresh(self) -> None:
        found = self.queue("GET", "/v1/nodes", None)["nodes"] if self.queue else ()
        # A machine's node may go by its full DNS name.
        self._statuses = {each["name"].partition(".")[0]: each for each in found}
        self._statuses |= {each["name"]: each for each in found}

    def status(self, node: Node) -> Json | None:
        return next(filter(None, map(self._statuses.get, (node.name, *node.aliases))), None)

    def _cluster_name(self, node: Node) -> str | None:
        status = self.status(node)
        names = [node.name, *node.aliases, *([status["name"]] if status else ())]
        found = self._cluster.find(names, None) if self._cluster else None
        return found.name if found else None

    def knows(self, node: Node) -> bool:
        return bool(self.status(node) or self._cluster_name(node))

    def busyness(self, node: Node) -> int:
        """Rank a machine. One that is drained already comes first, so that a second apply picks the same."""
        status = self.status(node)
        return 0 if not status else -1 if status["state"] in _DRAINED else int(status["tasks"])

    def close(self, nodes: Iterable[Node]) -> None:
        """Have the queue start nothing more on these machines."""
        statuses = filter(None, map(self.status, nodes))
        self._act("drain", [each["name"] for each in statuses if each["state"] not in _DRAINED])

    def _act(self, action: str, names: list[str]) -> None:
        if self.queue and names:
            self.queue(
                "POST", "/v1/nodes/actions", {"action": action, "nodes": names, "reason": self._reason}
            )

    def jobs_on(self, node: Node, only_queue: bool = False) -> str | None:
        """Say what runs on a machine that nothing would start again elsewhere."""
        if (status := self.status(node)) and status["tasks"]:
            return f"{counted(status['tasks'], 'task')} on {status['name']}"
        if not (self._cluster and (name := self._cluster_name(node))):
            return None
        # The queue's pods have no controller, so they are waited for even if the queue is out of reach.
        found = self._cluster.pods_to_evict(name)
        pods = [each for each in found if (each.is_batch_job if only_queue else not each.has_controller)]
        return f"the pods {listed(pods[:3])} on {name}" if pods else None

    def cluster_nodes(self) -> list[Node]:
        return [Node(name) for name in self._cluster.names] if self._cluster else []

    def empty(self, nodes: Sequence[Node], retries: RetryPolicy, only_queue: bool = False) -> None:
        """Drain machines, and wait until their jobs have ended."""

        def obstacle() -> str | None:
            self.refresh()
            self.close(nodes)
            self.refresh()
            return next(filter(None, (self.jobs_on(node, only_queue) for node in nodes)), None)

        retries.wait_out(
            obstacle, "the machines stay drained; try again, or add --force to end what runs there"
        )

    def evict(self, node: Node) -> str | None:
        """Cordon a machine and evict its pods. Say what is still there."""
        if not (self._cluster and (name := self._cluster_name(node))):
            return None
        self._cluster.cordon(name)
        self._cordoned[node.name] = name
        pods = self._cluster.pods_to_evict(name)
        if protected := [each for each in pods if not (each.is_terminating or self._cluster.evict(each))]:
            return f"the disruption budget of {listed(protected[:3])}"
        return f"{counted(len(pods), 'pod')} to leave {name}" if pods else None

    def uncordon(self, nodes: Iterable[Node]) -> None:
        for node in nodes:
            if self._cluster and (name := self._cordoned.pop(node.name, None)):
                self._cluster.lift_own_cordon(name)

    def note_deleted(self, node: Node) -> None:
        if status := self.status(node):
            self._deleted.add(status["name"])

    def reopen(self, nodes: Iterable[Node] | None = None) -> None:
        """End the drains that an apply of this spec began, on these machines or on all."""

        def have_left() -> bool:
            self.refresh()
            return not any(self._statuses.get(name, {}).get("slots") for name in self._deleted)

        Retrier(_NOTICE_S if nodes is None else 0).until(have_left)
        statuses = self._statuses.values() if nodes is None else filter(None, map(self.status, nodes))
        self._act("resume", sorted({each["name"] for each in statuses if each["reason"] == self._reason}))

    def unproven(self, nodes: Sequence[Node], least: int, gpus: int, peers: Sequence[Node]) -> str | None:
        """Say why fewer than `least` of the machines can take the work of `peers`, if that is so."""
        by_queue = any(map(self.status, peers))
        if not by_queue:
            # The list of the cluster's nodes is from before the new ones came.
            with suppress(AttributeError):
                del self._cluster
        check = self._queue_problem if by_queue else self._cluster_problem
        problems = {node.name: check(node, gpus) for node in nodes}
        if sum(problem is None for problem in problems.values()) >= least:
            return None
        reasons = (f"{name} {problem}" for name, problem in problems.items() if problem)
        return next(reasons, f"it has {counted(len(nodes), 'machine')} of {least}")

    def _queue_problem(self, node: Node, gpus: int) -> str | None:
        if not (status := self.status(node)):
            return "is not in the queue"
        if status["reason"] not in (None, self._reason):
            return f"is {status['state']}: {status['reason']}"
        fit = sum(not each["problem"] for each in status["gpus"])
        return f"offers {fit} of {counted(gpus, 'GPU')}" if fit < gpus else None

    def _cluster_problem(self, node: Node, gpus: int) -> str | None:
        state = self._cluster.find([node.name, *node.aliases], None) if self._cluster else None
        if not (state and state.is_ready):
            return "is not a Ready node"
        if state.agent_problems is not None:
            return f"has a fault: {state.agent_problems[0]}" if state.agent_problems else None
        prefixes = ("nvidia.com/", "amd.com/gpu", "gpu.intel.com/")
        offered = sum(
            int(count)
            for name, count in state.allocatable.items()
            if name.startswith(prefixes) and count.isdecimal()
        )
        return f"offers {offered} of {counted(gpus, 'GPU')}" if offered < gpus else None
