"""Where a server's runner leaves the nodes' reports, and finds the turns that it is to pass on."""

import asyncio

from gpuyard.repair.messages import Report, Turns


class RepairBoard:
    def __init__(self) -> None:
        self.reports: dict[str, Report] = {}
        self.has_new_report = asyncio.Event()
        self.turns: Turns | None = None
        """None until the server has read what it had stored."""
        self.has_new_turns = asyncio.Event()

    def report(self, node: str, report: Report | None) -> None:
        if report != self.reports.get(node):
            self.reports.pop(node, None)
            self.reports.update({node: report} if report else {})
            self.has_new_report.set()

    def publish(self, turns: Turns) -> None:
        if turns != self.turns:
            self.turns = turns
            self.has_new_turns.set()
