"""`RepairCoordinator`: grants the nodes their turns to repair, and drains a node for its reboot."""

import asyncio
import logging
import secrets
import time
from collections.abc import Sequence
from contextlib import suppress
from functools import partial

from gpuyard.batch.caller import Caller
from gpuyard.batch.dispatcher import Dispatcher
from gpuyard.batch.state.events import NodeStateSet
from gpuyard.common.errors import GpuyardError, RefusedError
from gpuyard.common.text import listed
from gpuyard.health.repair_policy import Policy
from gpuyard.repair.messages import Turn, Turns
from gpuyard.repair.turns import Fleet, Limits, NodeState, decide
from gpuyard.scheduler.nodes import Node

log = logging.getLogger(__name__)

_USER = "gpuyard"
_CHECK_S = 0.5
# A manager may order thousands of reboots, and a Lease has room for about a thousand turns.
_MOST_PUBLISHED = 500
# A task that outlasts SIGKILL by this long is stuck in the driver, and only the reboot ends it.
_STUCK_S = 600


def outage_of(node: Node) -> str | None:
    """Why the node gets no turn: it is down, or someone has cordoned it or is working on it."""
    whole = (each for each in node.unavailable if not each.gpus)
    return next((each.text for each in whole if each.kind in ("not_ready", "maintenance")), None)


class RepairCoordinator:
    """Each change is stored, together with the drain that belongs to it, before a node hears of it."""

    def __init__(self, dispatcher: Dispatcher) -> None:
        self._dispatcher, self._store = dispatcher, dispatcher.store.repairs
        self.board = dispatcher.runner.node_source.repairs
        self._stopping_since: dict[str, float] = {}

    @property
    def fleet(self) -> Fleet:
        return self._store.load()

    async def run(self) -> None:
        config, is_due = None, True
        while True:
            is_due |= self.board.has_new_report.is_set() or config is not self._dispatcher.config
            self.board.has_new_report.clear()
            config = self._dispatcher.config
            # The dispatcher reports a store that fails.
            with suppress(GpuyardError, OSError):
                is_due = is_due and await self._update()
            with suppress(TimeoutError):
                async with asyncio.timeout(_CHECK_S):
                    await self.board.has_new_report.wait()

    async def _update(self) -> bool:
        """Return whether anything waits or is under way."""
        fleet = self.fleet
        # Until a cluster's nodes are known, each would seem to have left.
        if fleet.turns and not self._dispatcher.runner.node_source.nodes():
            return True
        if self._decide(fleet) != fleet:
            await self._dispatcher.execute(self._advance)
        self.publish()
        return bool(self.fleet.turns) or any(each.request for each in self.board.reports.values())

    def publish(self) -> None:
        """Pass on what is stored. It is for use after a step."""
        config = self._dispatcher.config
        policy = Policy(config.repair, config.repair_limits.tries, config.repair_limits.relapse_hours)
        cluster = self._dispatcher.state.cluster

        def urgency(entry: tuple[str, Turn]) -> tuple[bool, ...]:
            node, turn = entry
            return turn.stage != "acting", turn.is_ordered, bool(cluster.grants_on(node))

        turns = dict(sorted(self.fleet.turns.items(), key=urgency)[:_MOST_PUBLISHED])
        self.board.publish(Turns(policy=policy, by_node=turns))

    def _decide(self, fleet: Fleet) -> Fleet:
        chosen = self._dispatcher.config.repair_limits
        limits = Limits(chosen.at_once, chosen.breaker_percent, 60 * chosen.breaker_minutes)
        return decide(fleet, self.board.reports, self._state_of, limits, time.time())

    def _drained_at(self, node: str) -> float | None:
        setting = self._dispatcher.state.nodes.settings.get(node, {}).get(None)
        return setting.time if setting and not setting.is_available else None

    def _state_of(self, name: str) -> NodeState | None:
        state = self._dispatcher.state
        if not (node := state.cluster.nodes.get(name)):
            return None
        attempts = [state.jobs[task.job].running[task.number] for task in state.cluster.grants_on(name)]
        if attempts and all(each.stop_signal for each in attempts):
            stopping_s = time.monotonic() - self._stopping_since.setdefault(name, time.monotonic())
        else:
            stopping_s = 0
            self._stopping_since.pop(name, None)
        is_stuck = stopping_s > self._dispatcher.config.max_grace_s + _STUCK_S
        return NodeState(not outage_of(node), not attempts or is_stuck, self._drained_at(name))

    def _advance(self) -> None:
        old = self.fleet
        new = self._decide(old)
        if new.breaker and not old.breaker:
            log.error("all repair has stopped: %s; see `gpuyard repairs`", new.breaker)
        for node, turn in old.turns.items():
            if node not in new.turns or new.turns[node].id != turn.id:
                self._end_drain(node, turn)
        for node, turn in new.turns.items():
            if turn.drained_at and (node not in old.turns or old.turns[node].id != turn.id):
                request = self.board.reports[node].request
                cards = listed(request.cards) if request and request.cards else "its GPUs"
                reason = f"it reboots once it is empty, to repair {cards}"
                self._dispatcher.apply(NodeStateSet(node, None, False, _USER, reason, turn.drained_at))
        self._store.save(new)

    def _end_drain(self, node: str, turn: Turn) -> None:
        # A drain that a manager has made since is theirs to end.
        if turn.drained_at is None or self._drained_at(node) != turn.drained_at:
            return
        report = self.board.reports.get(node)
        order = report.ended_order if report and turn.is_ordered else None
        if order and order.error:
            event = NodeStateSet(node, None, False, _USER, f"its reboot failed: {order.error}", time.time())
        else:
            reason = "it has rebooted" if order else "its repair needs it drained no longer"
            event = NodeStateSet(node, None, True, _USER, reason, time.time())
        self._dispatcher.apply(event)

    def check_reboots(self, nodes: Sequence[str]) -> None:
        turns = self.fleet.turns
        for node in nodes:
            report, turn = self.board.reports.get(node), turns.get(node)
            refusal = report.reboot_refusal if report else "no gpuyard agent runs there"
            if refusal:
                raise RefusedError(f"node {node} can't be rebooted: {refusal}; drain it without --reboot")
            if turn and turn.stage == "acting":
                raise RefusedError(f"a {turn.step} is under way on node {node}; see `gpuyard repairs`")

    def order_reboots(self, nodes: Sequence[str]) -> None:
        """For use in the step that has drained the nodes."""
        fleet = self.fleet
        order = partial(Turn, step="reboot", stage="draining", since=time.time(), is_ordered=True)
        orders = {node: order(id=secrets.token_hex(8), drained_at=self._drained_at(node)) for node in nodes}
        self._store.save(fleet.model_copy(update={"turns": fleet.turns | orders}))
        self.board.has_new_report.set()

    def end_turns(self, nodes: Sequence[str]) -> None:
        """For use in the step that resumes the nodes. It frees the turn of one that never came back."""
        fleet = self.fleet
        turns = {node: turn for node, turn in fleet.turns.items() if node not in nodes}
        if turns != fleet.turns:
            self._store.save(fleet.model_copy(update={"turns": turns}))
            self.board.has_new_report.set()

    async def close_breaker(self, caller: Caller) -> None:
        caller.require_manager("close the circuit breaker")
        await self._dispatcher.execute(lambda: self._store.save(self.fleet.with_breaker_closed()))
        log.info("%s has closed the circuit breaker", caller.name)
        self.publish()
        self.board.has_new_report.set()
