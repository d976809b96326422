"""Decides, for the server, which nodes may repair now. It is pure, and knows no way to any host."""

import math
from collections.abc import Callable, Mapping
from typing import NamedTuple

from pydantic import Field

from gpuyard.repair.messages import Message, Report, Turn

# With fewer, the first fault would open the breaker of a small site.
FEWEST_TO_TRIP = 3


class Limits(NamedTuple):
    at_once: int
    breaker_percent: float
    breaker_s: float


class NodeState(NamedTuple):
    """What the queue knows of a node."""

    is_up: bool
    is_empty: bool
    drained_at: float | None


class Fleet(Message):
    """What the server stores."""

    turns: dict[str, Turn] = Field(default_factory=dict)
    breaker: str | None = None
    """Why the circuit breaker is open."""
    incidents: dict[str, dict[str, float]] = Field(default_factory=dict)
    """When each node's faults were first heard of. Closing the breaker sets these to 0."""

    def with_breaker_closed(self) -> "Fleet":
        incidents = {node: dict.fromkeys(each, 0.0) for node, each in self.incidents.items()}
        return self.model_copy(update={"breaker": None, "incidents": incidents})


def decide(
    fleet: Fleet,
    reports: Mapping[str, Report],
    state_of: Callable[[str], NodeState | None],
    limits: Limits,
    now: float,
) -> Fleet:
    """Return the fleet's next state. `state_of` gives None for a node that has left the cluster."""
    incidents = _incidents(fleet, reports, now - limits.breaker_s, now)
    breaker = fleet.breaker or _trips(incidents, reports, limits, now)
    turns = {
        node: turn
        for node, turn in fleet.turns.items()
        if _goes_on(turn, reports.get(node), state_of(node), is_breaker_open=bool(breaker))
    }
    acting = sum(each.stage == "acting" for each in turns.values())
    # A manager may drain any number of nodes.
    draining = sum(each.stage == "draining" and not each.is_ordered for each in turns.values())
    requests = {node: report.request for node, report in reports.items() if report.request}
    # The node with the oldest fault goes first.
    for node in sorted(requests, key=lambda node: (min(incidents.get(node, {}).values(), default=0), node)):
        request, turn, state = requests[node], turns.get(node), state_of(node)
        if request.has_begun or not state or (turn and turn.id != request.id):
            continue
        # A manager may well cordon a node before ordering its reboot.
        if not state.is_up and not (turn and turn.is_ordered):
            continue
        is_reboot = request.step == "reboot"
        # Someone may be working on a node that a manager has drained.
        if not turn and (breaker or (is_reboot and state.drained_at is not None)):
            continue
        if not turn and request.needs_drain:
            if draining < limits.at_once:
                draining += 1
                drained_at = now if is_reboot else None
                turns[node] = Turn(
                    id=request.id, step=request.step, stage="draining", since=now, drained_at=drained_at
                )
            continue
        is_drained = request.is_draining and (state.is_empty or not is_reboot)
        is_ready = not request.waits_for and (is_drained or not request.needs_drain)
        if turn and turn.stage == "acting":
            # It must not hold the others up while it waits again.
            if not is_ready and request.needs_drain:
                turns[node] = turn.model_copy(update={"stage": "draining"})
            elif not is_ready:
                del turns[node]
        elif is_ready and acting < limits.at_once:
            acting += 1
            turn = turn or Turn(id=request.id, step=request.step, stage="acting", since=now)
            turns[node] = turn.model_copy(update={"stage": "acting", "since": now})
    return Fleet(turns=turns, breaker=breaker, incidents=incidents)


def _goes_on(turn: Turn, report: Report | None, state: NodeState | None, is_breaker_open: bool) -> bool:
    """A node that does not come back keeps its turn, so that the same does not happen to the next."""
    if not state:
        return False
    if turn.step == "reboot" and turn.stage == "draining" and state.drained_at != turn.drained_at:
        # A manager has resumed the node, or has drained it for something else.
        return False
    if turn.is_ordered:
        return not (report and report.ended_order and report.ended_order.id == turn.id)
    if report and not (report.request and report.request.id == turn.id):
        return False
    has_begun = turn.stage == "acting" or bool(report and report.request and report.request.has_begun)
    return has_begun or not is_breaker_open


def _incidents(
    fleet: Fleet, reports: Mapping[str, Report], since: float, now: float
) -> dict[str, dict[str, float]]:
    """Keep the faults that are present or recent."""
    incidents = {}
    for node in {*fleet.incidents, *(node for node, report in reports.items() if report.incidents)}:
        known = fleet.incidents.get(node, {})
        present = reports[node].incidents if node in reports else ()
        kept = {name: at for name, at in known.items() if at > since}
        if kept := kept | {name: known.get(name, now) for name in present}:
            incidents[node] = kept
    return incidents


def _trips(
    incidents: Mapping[str, Mapping[str, float]], reports: Mapping[str, Report], limits: Limits, now: float
) -> str | None:
    recent = [sum(at > now - limits.breaker_s for at in each.values()) for each in incidents.values()]
    if sum(recent) < FEWEST_TO_TRIP:
        return None
    sizes = [report.gpus for report in reports.values() if report.gpus]
    if len(sizes) >= FEWEST_TO_TRIP:
        faulty, total, unit = sum(map(bool, recent)), len(sizes), "GPU nodes"
    else:
        faulty, total, unit = min(sum(recent), sum(sizes)), sum(sizes), "GPUs"
    if faulty < max(FEWEST_TO_TRIP, math.ceil(total * limits.breaker_percent / 100)):
        return None
    return f"{faulty} of {total} {unit} had a fault within {limits.breaker_s / 60:g} minutes"
