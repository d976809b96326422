"""What a job asks for and how it is started. Both are stored as JSON, so a new field needs a default."""

from dataclasses import dataclass, field
from typing import Literal

State = Literal["pending", "running", "succeeded", "failed", "cancelled"]
ACTIVE_STATES = ("pending", "running")

GpuIds = Literal["uuid", "index"]
StopSignal = Literal["INT", "TERM", "KILL"]
# Soft limits that a job takes from its caller: those that training jobs run into.
Limit = Literal["NOFILE", "STACK", "MEMLOCK", "CORE"]


@dataclass(frozen=True)
class Request:
    """The resources that a job needs. Equal requests wait in one line."""

    gpus: int = 0
    model: str | None = None
    vendor: str | None = None
    integrated: bool = False
    slots: int = 1


@dataclass(frozen=True)
class Launch:
    command: list[str]
    cwd: str
    environment: dict[str, str]
    umask: int = 0o022
    merge_output: bool = False
    """Send stderr to stdout's file, which keeps the order of their lines."""
    gpu_ids: GpuIds | None = None
    limits: dict[Limit, int] = field(default_factory=dict)
    stdin: dict[str, int] | None = None
    """The pid of a process whose standard input the job opens, and that file's device, inode and offset."""


@dataclass(frozen=True)
class Ending:
    exit_status: int | None
    """128+n after signal n; None if the command's status was never learnt."""
    signal: int | None = None
    cancelled: bool = False
    reason: str | None = None

    @property
    def state(self) -> State:
        if self.cancelled:
            return "cancelled"
        return "succeeded" if self.exit_status == 0 else "failed"
