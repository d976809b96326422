"""What a node and the server tell each other of repairs. On one machine they share a process."""

from typing import Literal, Self

from pydantic import BaseModel, ConfigDict, Field, ValidationError

from gpuyard.health.repair_policy import Policy
from gpuyard.health.repairs import EndedOrder


class Message(BaseModel):
    model_config = ConfigDict(frozen=True)

    version: Literal[1] = 1

    @classmethod
    def parse(cls, text: str | None) -> Self | None:
        """Return None for a message that is missing, damaged or newer."""
        try:
            return cls.model_validate_json(text) if text else None
        except ValidationError:
            return None


class Request(BaseModel):
    model_config = ConfigDict(frozen=True)

    id: str
    """No two tries have the same, so a turn that a node still remembers is good for nothing else."""
    step: Literal["reset", "reboot"]
    cards: tuple[str, ...]
    needs_drain: bool
    """Healthy GPUs, or the whole node, must first be kept from new work."""
    is_draining: bool = False
    """The node keeps them from it now."""
    waits_for: str | None = None
    """What still holds a GPU that the step disturbs."""
    has_begun: bool = False


class Report(Message):
    """From a node."""

    request: Request | None = None
    ended_order: EndedOrder | None = None
    reboot_refusal: str | None = None
    """Why it takes no order to reboot."""
    gpus: int = 0
    incidents: tuple[str, ...] = Field(default=(), max_length=1024)
    """A name for each card's latest fault. Faults that one reboot cures have one name."""
    needing_service: tuple[str, ...] = ()
    totals: dict[str, int] = {}
    """How many events there have been, by reason."""


class Turn(BaseModel):
    model_config = ConfigDict(frozen=True)

    id: str
    step: Literal["reset", "reboot"]
    stage: Literal["draining", "acting"]
    since: float
    is_ordered: bool = False
    """A manager has asked for it, and not the node."""
    drained_at: float | None = None
    """The time of the drain that ends with this turn."""


class Turns(Message):
    """From the server, to all nodes."""

    policy: Policy = Policy()
    by_node: dict[str, Turn] = {}
