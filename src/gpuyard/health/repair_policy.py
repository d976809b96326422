"""What a node may do to repair its GPUs. The server's settings import this, so it needs no hardware code."""

from dataclasses import dataclass, replace
from typing import Literal, get_args

Mode = Literal["off", "reset", "reboot"]
Step = Literal["test", "reset", "reboot"]
"""From the least to the most. A test follows each of the others too."""


@dataclass(frozen=True)
class Policy:
    mode: Mode = "off"
    tries: int = 3
    relapse_hours: float = 24

    def up_to(self, mode: Mode) -> "Policy":
        return replace(self, mode=min(self.mode, mode, key=get_args(Mode).index))

    def allows(self, step: Step) -> bool:
        return step in ("test", self.mode) or self.mode == "reboot"
