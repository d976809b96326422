"""`NodeQueries`: the nodes, with their state and what is free on them."""

import asyncio
import os
import time
from collections import Counter
from contextlib import suppress
from typing import Literal, TypedDict

from gpuyard.batch.admission.resolve import expand_hosts
from gpuyard.batch.dispatcher import Dispatcher
from gpuyard.batch.state.nodes import whole_gpu
from gpuyard.batch.views.windows import list_windows
from gpuyard.common.errors import NotFoundError
from gpuyard.common.json_types import Json
from gpuyard.common.peers import user_name
from gpuyard.jobs.patterns import matching
from gpuyard.jobs.types import WHOLE
from gpuyard.scheduler.availability import Unavailability
from gpuyard.scheduler.nodes import GLOBAL, MEMORY, SLOTS, Node


class NodeStatus(TypedDict):
    name: str
    state: Literal["idle", "busy", "draining", "drained", "unavailable"]
    reason: str | None
    changed_by: str | None
    changed_at: float | None
    tasks: int
    slots: int
    free_slots: int
    gpus: list[Json]
    drained_gpus: list[Json]


class NodeQueries:
    def __init__(self, dispatcher: Dispatcher) -> None:
        self._dispatcher = dispatcher

    def hosts(self) -> list[Node]:
        return self._dispatcher.state.cluster.hosts

    def nodes(self) -> list[NodeStatus]:
        """A drained node stays on the list while it is out of the cluster."""
        names = {*(node.name for node in self.hosts()), *self._dispatcher.state.nodes.drained()}
        return [self.status(name) for name in sorted(names)]

    def status(self, name: str) -> NodeStatus:
        state = self._dispatcher.state
        node, setting = state.cluster.nodes.get(name), state.nodes.settings.get(name, {}).get(None)
        if name == GLOBAL or not (node or setting or name in state.nodes.drained_gpus):
            raise NotFoundError(f"there is no node {name}; see `gpuyard nodes`")
        tasks = len(state.cluster.grants_on(name))
        status: NodeStatus = {
            "name": name,
            "state": "busy" if tasks else "idle",
            "reason": None,
            "changed_by": setting.user if setting else None,
            "changed_at": setting.time if setting else None,
            "tasks": tasks,
            "slots": node.shape.slots if node else 0,
            "free_slots": max(0, state.cluster.capacity.free[name].amounts[SLOTS]) if node else 0,
            "gpus": self._gpus(node) if node else [],
            "drained_gpus": self.drained_gpus(name),
        }
        if setting and not setting.is_available:
            status["state"], status["reason"] = "draining" if tasks else "drained", setting.reason
        elif closure := self.closure(node) if node else "it is not in the cluster":
            status["state"], status["reason"] = "unavailable", str(closure)
        return status

    async def wait_until_empty(self, name: str, timeout_s: float, gpu: str | None = None) -> NodeStatus:
        with suppress(TimeoutError):
            async with asyncio.timeout(timeout_s):
                while timeout_s and self._count_tasks(name, gpu):
                    await self._dispatcher.feed.next_change().wait()
        return self.status(name)

    def _count_tasks(self, name: str, gpu: str | None) -> int:
        grants = self._dispatcher.state.cluster.grants_on(name).values()
        return sum(not gpu or gpu in (*each.cards, *map(whole_gpu, each.cards)) for each in grants)

    def drained_gpus(self, name: str) -> list[Json]:
        return [
            {
                "id": gpu,
                "reason": each.reason,
                "changed_by": each.user,
                "changed_at": each.time,
                "tasks": self._count_tasks(name, gpu),
            }
            for gpu, each in self._dispatcher.state.nodes.drained_gpus.get(name, {}).items()
        ]

    def reservations(self) -> list[Json]:
        return list_windows(self._dispatcher.state.cluster)

    def history(self, name: str) -> list[Json]:
        """Each time that the node or one of its GPUs was drained or resumed, oldest first."""
        return [
            {
                "action": "resume" if each.is_available else "drain",
                "user": each.user,
                "time": each.time,
                "reason": each.reason or None,
                "gpu": each.gpu,
            }
            for each in self._dispatcher.store.history.node_states(name)
            if not each.queue
        ]

    def closure(self, node: Node) -> Unavailability | None:
        """Why no queue may start anything on the node."""
        for window in self._dispatcher.state.cluster.current_windows(now := time.time()):
            if window.is_for_maintenance and window.start <= now and node.name in window.nodes:
                return node.closure() or Unavailability(node.name, "window", window.manager, str(window))
        if not node.unavailable:
            return None
        closures = [node.closure(queue) for queue in self._dispatcher.config.all_queues]
        return node.closure() or (closures[0] if all(closures) else None)

    def cluster(self) -> Json:
        config, state = self._dispatcher.config, self._dispatcher.state
        names = [node.name for node in self.hosts()]
        used = Counter[tuple[str, str]]()
        for allocation in state.cluster.by_end:
            for grant in allocation.grants:
                used[allocation.scheduling_class.account.queue, grant.node] += grant.slots
        return {
            "nodes": [self.resources(node) for node in self.hosts()],
            "counted": self._counted(GLOBAL),
            "managers": [user_name(os.geteuid()), *config.managers],
            "queues": {
                name: {
                    **each.model_dump(),
                    "nodes": {
                        node: {"used": used[name, node], "disabled": not state.nodes.is_available(node, name)}
                        for node in matching(names, expand_hosts(each.hosts or ["*"], config))
                    },
                }
                for name, each in config.all_queues.items()
            },
            "parallel_environments": {
                name: each.model_dump() for name, each in config.all_environments.items()
            },
            # Every user reads this, and a webhook's address in `notify_command` is a secret.
            "config": config.model_dump(exclude={"queues", "parallel_environments", "notify_command"}),
        }

    def resources(self, node: Node) -> Json:
        source, amounts = (
            self._dispatcher.runner.node_source,
            self._dispatcher.state.cluster.capacity.free[node.name].amounts,
        )
        return {
            "name": node.name,
            "arch": source.arch,
            "closed": str(closure) if (closure := node.closure()) else None,
            "slots": node.shape.slots,
            "free_slots": max(0, amounts[SLOTS]),
            "memory_mib": node.shape.memory_mib,
            "free_memory_mib": max(0, amounts[MEMORY]),
            "gpus": self._gpus(node),
            "counted": self._counted(node.name),
            **source.load(node.name),
        }

    def _gpus(self, node: Node) -> list[Json]:
        amounts = self._dispatcher.state.cluster.capacity.free[node.name].amounts
        return [
            {"id": card.id, "model": card.model, "mig": card.mig, "free": max(0, amounts[at]) / WHOLE}
            | {"problem": card.problem or (each.text if (each := node.withheld.get(card.id)) else None)}
            for at, card in node.shape.cards.items()
        ]

    def _counted(self, node: str) -> Json:
        shape, amounts, _ = self._dispatcher.state.cluster.capacity.free[node]
        return {
            name: {"total": shape.counted[name], "free": amounts[at]} for name, at in shape.counted_at.items()
        }
