"""The events that change the job state, and the effects that result."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

from gpuyard.batch.state.attempt import Attempt, Interruption, Signal
from gpuyard.batch.state.dependencies import Unmet
from gpuyard.batch.state.job import Job, JobSpec, Parents
from gpuyard.common.json_types import Json
from gpuyard.jobs.task_ranges import TaskSet
from gpuyard.jobs.types import Action, Delivery, ExitResult, LaunchSpec, State, StopSignal
from gpuyard.scheduler.cluster import Account
from gpuyard.scheduler.nodes import Node
from gpuyard.scheduler.windows import Window

TaskState = State | Literal["error"]


class AdmittedJob(NamedTuple):
    name: str
    spec: JobSpec
    parents: Parents
    launch: Json
    """The fields of `LaunchSpec` that were given."""
    idempotency_key: str | None
    unmet: Unmet | None = None


@dataclass
class JobsSubmitted:
    jobs: Sequence[AdmittedJob]


@dataclass
class JobAltered:
    job: int
    name: str
    spec: JobSpec
    parents: Parents
    launch: LaunchSpec
    unmet: Unmet | None = None


@dataclass
class ActionRequested:
    action: Action
    tasks: Mapping[int, TaskSet]
    """By job."""
    stop_signal: StopSignal = "TERM"
    reason: str | None = None
    is_by_manager: bool = False
    """A manager acts on other users' jobs."""
    delivery: Delivery | None = None
    """What the action `signal` sends."""


@dataclass
class AttemptStarted:
    attempt: Attempt


@dataclass
class AttemptPreempted:
    attempt: Attempt
    longest_warning_s: float


@dataclass
class AttemptInterrupted:
    attempt: Attempt
    interruption: Interruption


@dataclass
class AttemptDispatched:
    attempt: Attempt
    gpus: list[Json] | None = None
    """Its GPUs, if the runner has learnt more about them."""


@dataclass
class AttemptProgressed:
    attempt: Attempt
    note: str | None


@dataclass
class AttemptExited:
    attempt: Attempt
    result: ExitResult
    ended_at: float


@dataclass
class AttemptSettled:
    """It is now known whether a fault of its GPUs has made it fail."""

    attempt: Attempt


@dataclass
class AttemptNotStarted:
    attempt: Attempt
    obstacle: str | None


@dataclass
class NodeChanged:
    node: Node


@dataclass
class NodeRemoved:
    name: str


@dataclass
class NodeStateSet:
    """A manager drained or resumed a node or one of its GPUs, or disabled or enabled one queue on it."""

    node: str
    queue: str | None
    is_available: bool
    user: str
    reason: str
    time: float
    gpu: str | None = None


@dataclass
class WindowSet:
    """A manager made an advance reservation, or ended one."""

    window: Window


@dataclass
class TimePassed:
    pass


AttemptEvent = (
    AttemptPreempted
    | AttemptInterrupted
    | AttemptDispatched
    | AttemptProgressed
    | AttemptExited
    | AttemptSettled
    | AttemptNotStarted
)
NodeEvent = NodeChanged | NodeRemoved | NodeStateSet
Event = (
    JobsSubmitted
    | JobAltered
    | ActionRequested
    | AttemptStarted
    | AttemptEvent
    | NodeEvent
    | WindowSet
    | TimePassed
)


class Usage(NamedTuple):
    time: float
    account: Account
    tasks: int
    gpu_s: float
    slot_s: float


class EndedAttempt(NamedTuple):
    attempt: Attempt
    result: ExitResult
    task_state: TaskState
    usage: Usage


@dataclass(slots=True)
class Effects:
    """What an event leaves to do. The dispatcher stores the changes, and acts once they are on disk."""

    added_jobs: Sequence[tuple[Job, AdmittedJob]] = ()
    changed_jobs: dict[int, Job] = field(default_factory=dict)
    changed_attempts: list[Attempt] = field(default_factory=list)
    ended: EndedAttempt | None = None
    vacated: Attempt | None = None
    withdrawn: Attempt | None = None
    signals: list[tuple[Attempt, Signal]] = field(default_factory=list)
    deliveries: list[tuple[Attempt, Delivery]] = field(default_factory=list)
    new_limits: Sequence[Attempt] = ()
    notices: list[Json] = field(default_factory=list)
    """Entries for the feed that clients follow."""
    needs_cycle: bool = True
    """False if the event can't let any task start."""


@dataclass(slots=True)
class StepEffects:
    """The effects of all the events of one step."""

    immediate_jobs: list[Job] = field(default_factory=list)
    """The new jobs that have asked to start at once."""
    changed_jobs: dict[int, Job] = field(default_factory=dict)
    notices: list[Json] = field(default_factory=list)
    on_attempts: list[Effects] = field(default_factory=list)

    def add(self, effects: Effects) -> None:
        if effects.added_jobs:
            self.immediate_jobs += [job for job, _ in effects.added_jobs if job.spec.options.now]
        self.changed_jobs |= effects.changed_jobs
        self.notices += effects.notices
        has_orders = effects.signals or effects.deliveries or effects.new_limits
        if has_orders or effects.ended or effects.vacated or effects.withdrawn:
            self.on_attempts.append(effects)
