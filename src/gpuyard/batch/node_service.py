"""`NodeService`: a manager's commands that take nodes, GPUs and queues out of service, and put them back."""

import time
from collections.abc import Callable, Sequence
from typing import NamedTuple

from gpuyard.batch.caller import Caller
from gpuyard.batch.dispatcher import Dispatcher
from gpuyard.batch.repairs import RepairCoordinator
from gpuyard.batch.selection import select_nodes, select_queue_instances
from gpuyard.batch.state.events import NodeStateSet
from gpuyard.batch.state.nodes import whole_gpu
from gpuyard.common.errors import NotFoundError, RefusedError
from gpuyard.common.json_types import Json
from gpuyard.common.text import listed


class _Target(NamedTuple):
    node: str
    queue: str | None = None
    gpu: str | None = None


class NodeService:
    def __init__(self, dispatcher: Dispatcher, caller: Caller) -> None:
        self._dispatcher, self.caller = dispatcher, caller
        self._repairs = RepairCoordinator(dispatcher)

    async def set_node_state(
        self,
        words: Sequence[str],
        is_available: bool,
        reason: str,
        gpu: str | None = None,
        reboots: bool = False,
    ) -> list[Json]:
        """Drain or resume nodes, or one GPU on each. What is drained can be named even after it has left."""
        action = "resume" if is_available else "drain"
        self.caller.require_manager(f"{action} {f'GPU {gpu} of ' if gpu else ''}{' '.join(words)}")
        state = self._dispatcher.state
        known = [*(node.name for node in state.cluster.hosts), *state.nodes.drained()]
        known += state.nodes.drained_gpus if gpu else ()
        nodes = select_nodes(known, self._dispatcher.config, words)
        if gpu:
            for node in nodes:
                self._check_gpu(node, gpu, is_available)
        targets = [_Target(node, gpu=gpu) for node in nodes]
        if reboots:
            self._repairs.check_reboots(nodes)

        def change_turns() -> None:
            if reboots:
                self._repairs.order_reboots(nodes)
            elif is_available and not gpu:
                self._repairs.end_turns(nodes)

        reason += "; it reboots once it is empty" if reboots else ""
        results = await self._set_available(targets, is_available, reason, change_turns)
        self._repairs.publish()
        return results

    async def set_queue_state(self, patterns: Sequence[str], is_available: bool) -> list[Json]:
        """Disable or enable queues on nodes, as `qmod` does."""
        self.caller.require_manager(f"{'enable' if is_available else 'disable'} {' '.join(patterns)}")
        nodes, config = [node.name for node in self._dispatcher.state.cluster.hosts], self._dispatcher.config
        instances = [each for pattern in patterns for each in select_queue_instances(nodes, config, pattern)]
        return await self._set_available(
            [_Target(node, queue) for queue, node in instances], is_available, ""
        )

    def _check_gpu(self, name: str, gpu: str, is_available: bool) -> None:
        """Refuse a change that would not have its effect."""
        state = self._dispatcher.state
        drain, node = state.nodes.drain_of(name, gpu), state.cluster.nodes.get(name)
        if is_available and drain:
            if drain.gpu != gpu:
                raise RefusedError(f"all of GPU {drain.gpu} is drained; resume that")
            return
        cards = [card.id for card in node.shape.cards.values()] if node else []
        details = self._dispatcher.runner.node_source.describe(name)["gpus"] if node else []
        picked = {each["id"] for each in details if each.get("kubelet_picks")}
        if not is_available and picked and (gpu in picked or gpu not in cards):
            raise RefusedError(
                f"on {name} a device plugin picks each pod's GPU, so the queue can't avoid one; "
                "drain the whole node, or run `gpuyard gpu disable` on it"
            )
        if gpu not in (*cards, *map(whole_gpu, cards)):
            raise NotFoundError(f"node {name} has no GPU {gpu}; it has {listed(cards) if cards else 'none'}")

    async def _set_available(
        self,
        targets: Sequence[_Target],
        is_available: bool,
        reason: str,
        then: Callable[[], None] = lambda: None,
    ) -> list[Json]:
        dispatcher = self._dispatcher

        def apply() -> list[Json]:
            results, nodes = [], dispatcher.state.nodes
            for node, queue, gpu in targets:
                was_available = (
                    gpu not in nodes.drained_gpus.get(node, ()) if gpu else nodes.is_available(node, queue)
                )
                is_change = was_available != is_available
                # To drain again replaces the reason.
                if is_change or (reason and not is_available):
                    dispatcher.apply(
                        NodeStateSet(node, queue, is_available, self.caller.name, reason, time.time(), gpu)
                    )
                results.append({"queue": queue, "node": node, "changed": is_change})
            then()
            return results

        return await dispatcher.execute(apply)
