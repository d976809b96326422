"""Advance reservations: windows of time in which nodes are kept for maintenance, or for some users."""

import time
from dataclasses import dataclass

from gpuyard.common.text import listed


@dataclass(frozen=True)
class Window:
    id: int
    nodes: frozenset[str]
    start: float
    end: float
    users: frozenset[str] = frozenset()
    projects: frozenset[str] = frozenset()
    reason: str = ""
    manager: str = ""

    @property
    def is_for_maintenance(self) -> bool:
        return not (self.users or self.projects)

    def overlaps(self, start: float, end: float) -> bool:
        return start < self.end and end > self.start

    def admits(self, user: str, project: str) -> bool:
        return user in self.users or project in self.projects

    def __str__(self) -> str:
        # The server's time zone may not be the reader's, so it is named.
        start = time.strftime("%Y-%m-%d %H:%M", time.localtime(self.start))
        end = time.strftime("%Y-%m-%d %H:%M %Z", time.localtime(self.end))
        purpose = "maintenance" if self.is_for_maintenance else listed(sorted(self.users | self.projects))
        return f"reservation {self.id} for {self.reason or purpose}, from {start} to {end}"
