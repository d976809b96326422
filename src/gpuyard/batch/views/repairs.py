"""`RepairQueries`: the repairs that wait or are under way, for the API and for Prometheus."""

import time
from collections import Counter
from collections.abc import Iterator

from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric

from gpuyard.batch.dispatcher import Dispatcher
from gpuyard.batch.repairs import RepairCoordinator, outage_of
from gpuyard.common.json_types import Json
from gpuyard.common.text import counted
from gpuyard.repair.turns import Fleet


class RepairQueries:
    def __init__(self, dispatcher: Dispatcher, coordinator: RepairCoordinator) -> None:
        self._dispatcher, self._coordinator = dispatcher, coordinator

    def overview(self) -> Json:
        reports = self._coordinator.board.reports
        return {
            "repair": self._dispatcher.config.repair,
            "breaker": self._coordinator.fleet.breaker,
            "repairs": self._repairs(),
            "needing_service": [
                {"node": node, "gpu": gpu}
                for node in sorted(reports)
                for gpu in reports[node].needing_service
            ],
        }

    def _repairs(self) -> list[Json]:
        reports, fleet = self._coordinator.board.reports, self._coordinator.fleet
        turns = fleet.turns
        rows = []
        for node in sorted({*turns, *(node for node, report in reports.items() if report.request)}):
            turn, request = turns.get(node), reports[node].request if node in reports else None
            subject = turn or request
            assert subject
            stage = "acting" if request and request.has_begun else turn.stage if turn else "waiting"
            rows.append(
                {
                    "node": node,
                    "step": subject.step,
                    "gpus": list(request.cards) if request else [],
                    "stage": stage,
                    "since": turn.since if turn else None,
                    "is_ordered": bool(turn and turn.is_ordered),
                    "waits_for": None
                    if stage == "acting"
                    else self._awaited(node, subject.step, stage, fleet),
                }
            )
        return rows

    def _awaited(self, node: str, step: str, stage: str, fleet: Fleet) -> str:
        state, report = self._dispatcher.state, self._coordinator.board.reports.get(node)
        if stage == "waiting" and fleet.breaker:
            return "the circuit breaker to be closed"
        if stage == "waiting" and step == "reboot" and not state.nodes.is_available(node):
            return "a manager to resume the node, or to drain it with --reboot"
        if stage == "draining" and step == "reboot" and (tasks := len(state.cluster.grants_on(node))):
            return counted(tasks, "task")
        if not (report and report.request):
            return "the node to answer"
        is_ordered = node in fleet.turns and fleet.turns[node].is_ordered
        if (
            not is_ordered
            and node in state.cluster.nodes
            and (outage := outage_of(state.cluster.nodes[node]))
        ):
            return f"the node to be back: {outage}"
        return report.request.waits_for or "its turn"

    def metrics(self) -> Iterator[Metric]:
        fleet, reports = self._coordinator.fleet, self._coordinator.board.reports
        yield GaugeMetricFamily(
            "gpuyard_repair_breaker_open", "1 while all repair is stopped.", bool(fleet.breaker)
        )
        stages = Counter(each["stage"] for each in self._repairs())
        turns = GaugeMetricFamily("gpuyard_repair_turns", "Nodes with a repair.", labels=("stage",))
        for stage in ("waiting", "draining", "acting"):
            turns.add_metric((stage,), stages[stage])
        ages = GaugeMetricFamily(
            "gpuyard_repair_turn_age_seconds", "For how long a node has been acting.", labels=("node", "step")
        )
        for node, turn in fleet.turns.items():
            if turn.stage == "acting":
                ages.add_metric((node, turn.step), time.time() - turn.since)
        cards = GaugeMetricFamily(
            "gpuyard_gpus_needing_service", "GPUs that stay out until a person comes.", labels=("node",)
        )
        events = CounterMetricFamily("gpuyard_repair_events", "Steps of repairs.", labels=("node", "event"))
        for node, report in reports.items():
            if report.needing_service:
                cards.add_metric((node,), len(report.needing_service))
            for event, count in report.totals.items():
                events.add_metric((node, event), count)
        yield from (turns, ages, cards, events)
