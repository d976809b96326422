"""Joins this machine's repairer to the server that runs on it."""

import os
from collections.abc import Iterable

from gpuyard.batch.state.nodes import whole_gpu
from gpuyard.health.monitor import HealthMonitor
from gpuyard.repair.board import RepairBoard
from gpuyard.repair.messages import Report
from gpuyard.repair.repairer import Repairer

_NOT_THE_SERVICE = (
    "only the system service reboots a host, since a private server does not know of others' jobs"
)


class LocalRepairs:
    def __init__(self, node: str, is_simulated: bool, is_system: bool) -> None:
        self.board = RepairBoard()
        self._node, self._is_system = node, is_system
        self._repairer = Repairer(is_simulated)

    def update(self, health: HealthMonitor, cards_in_use: Iterable[str]) -> None:
        if not (turns := self.board.turns):
            return
        policy, turn = turns.policy, turns.by_node.get(self._node)
        given_to = dict.fromkeys(map(whole_gpu, cards_in_use), "a job of the queue")
        report: Report | None = Report(reboot_refusal=_NOT_THE_SERVICE)
        if self._is_system:
            report = self._repairer.update(health, policy, turn, given_to)
        # Any other private server leaves the machine's repairs to whoever makes them.
        elif policy.mode != "off" and os.geteuid() == 0:
            report = self._repairer.update(health, policy.up_to("reset"), turn, given_to, _NOT_THE_SERVICE)
        if report:
            self.board.report(self._node, report)
