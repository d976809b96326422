"""An attempt: one run of one task."""

from dataclasses import dataclass, field
from typing import Literal, TypedDict

from gpuyard.batch.state.job import Job
from gpuyard.common.json_types import Json
from gpuyard.jobs.types import AttemptId, Cause, StopSignal
from gpuyard.scheduler.cluster import Allocation
from gpuyard.scheduler.nodes import GLOBAL, Grant

Signal = StopSignal | Literal["STOP", "CONT"]
CREDENTIAL_PREFIX = "gpuyard-job."
RequeueCause = Literal["preempted", "rerun"]


class Interruption(TypedDict):
    """Why the server ends an attempt that its owner has not cancelled."""

    cause: Cause
    reason: str
    requeue: bool
    """Whether the task runs again, provided that it is rerunnable."""
    pause_s: float
    """How long its job then starts nothing."""
    card: str | None
    """The GPU that has failed under it, if that is the cause."""


class PendingExit(TypedDict):
    """How an attempt has failed, while a fault of its GPUs may yet be reported."""

    result: Json
    """The fields of its `ExitResult`."""
    ended_at: float
    keeps_resources: bool


@dataclass(eq=False, slots=True)
class Attempt:
    job: Job
    allocation: Allocation
    number: int
    nonce: str
    """A random value that no other attempt has. It is in the environment of the attempt's processes."""
    runner_handle: str
    """What the runner needs to find it after a restart: the machine's boot id, or the name of its pods."""
    gpus: list[Json]
    """The id, model and UUID of each GPU that it holds."""
    resource_ids: dict[str, list[str]] = field(default_factory=dict)
    """The ids that it holds of each counted resource that has ids."""
    may_have_run: bool = False
    """The task has been handed to its worker. Until then it counts as pending, and can safely start anew."""
    stop_signal: StopSignal | None = None
    requeue_cause: RequeueCause | None = None
    """Why it is being stopped, if its task is to run again."""
    interruption: Interruption | None = None
    exit: PendingExit | None = None
    warned_until: float | None = None
    """It has been warned of its preemption, and is stopped at this time."""
    has_new_limit: bool = False
    """Its run time limit has changed since it started."""
    is_suspended: bool = False
    is_suspended_by_manager: bool = False
    secret: str = ""
    """The private part of `credential`."""
    note: str | None = None
    """The runner's latest word on what delays it. This is not stored."""
    task: int = field(init=False)
    id: AttemptId = field(init=False)

    def __post_init__(self) -> None:
        self.task = self.allocation.task.number
        self.id = AttemptId(self.job.id, self.task, self.number)

    @property
    def credential(self) -> str:
        """A token with which the task can act as its owner for as long as this attempt runs."""
        return f"{CREDENTIAL_PREFIX}{self.job.id}.{self.task}.{self.secret}"

    @property
    def is_cancelled(self) -> bool:
        return bool(self.stop_signal and not (self.requeue_cause or self.interruption))

    @property
    def is_vacated(self) -> bool:
        """It has given up its resources, and only its outcome is still open."""
        return bool(self.exit and not self.exit["keeps_resources"])

    @property
    def host_grants(self) -> list[Grant]:
        """What it holds on each host. The master host comes first."""
        return [grant for grant in self.allocation.grants if grant.node != GLOBAL]

    @property
    def label(self) -> str:
        return f"{self.job.id}.{self.task}" if self.job.spec.is_array else str(self.job.id)
