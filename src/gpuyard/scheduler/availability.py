"""The reasons for which a node, or some of its GPUs, takes no new work."""

from typing import Literal, NamedTuple

UnavailableKind = Literal[
    "drained",
    "queue_disabled",
    "maintenance",
    "window",
    "not_ready",
    "planned",
    "gpu_fault",
    "gpu_disabled",
    "in_use",
]
"""A `planned` node is one that an autoscaler could add. GPUs that are `in_use` are held outside the queue."""


class GpuFault(NamedTuple):
    """A fault that harms the work that already runs on a GPU."""

    address: str
    text: str
    is_fatal: bool = True
    """Otherwise one of its links is down, and work that needs none goes on."""


class Unavailability(NamedTuple):
    """One such reason. It is expected to end, so a job that needs the node waits and is not refused."""

    node: str
    kind: UnavailableKind
    source: str
    """The user or the program that reported it."""
    text: str
    gpus: tuple[str, ...] = ()
    """The ids of the cards. If there are none, it applies to the whole node."""
    queue: str | None = None
    """The only queue to which it applies."""

    def __str__(self) -> str:
        if self.kind == "drained":
            return f"node {self.node} was drained by {self.source}: {self.text}"
        if self.kind == "queue_disabled":
            return (
                f"queue {self.queue}@{self.node} is disabled; `qmod -e {self.queue}@{self.node}` enables it"
            )
        if self.kind in ("gpu_fault", "gpu_disabled"):
            return f"unavailable on {self.node}: {self.text}"
        return self.text
