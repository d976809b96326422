"""A job, as the server holds it in memory."""

from dataclasses import dataclass, field
from functools import cached_property
from typing import TYPE_CHECKING, Literal, NamedTuple, TypedDict, get_args

from gpuyard.batch.admission.request import JobOptions
from gpuyard.common.json_types import Json
from gpuyard.dialects.table import DIALECTS
from gpuyard.jobs.task_ranges import NO_TASKS, TaskSet, parse_tasks
from gpuyard.jobs.types import Cause, RunSettings, State
from gpuyard.scheduler.cluster import SchedulingClass

if TYPE_CHECKING:
    from gpuyard.batch.state.attempt import Attempt

Dependency = Literal["after", "after_ok", "after_failure", "after_start", "after_each", "after_each_ok"]
DEPENDENCIES: tuple[Dependency, ...] = get_args(Dependency)
TASK_BY_TASK: tuple[Dependency, ...] = ("after_each", "after_each_ok")
Parents = dict[Dependency, dict[int, TaskSet | None]]
"""For each kind of dependency, the ids of jobs, each with the tasks that are meant or with None for all."""
NEVER_RAN: tuple[Cause, ...] = ("folder", "files", "unstarted")
"""The causes that end an attempt before its command has begun."""
CUT_SHORT: tuple[Cause, ...] = (*NEVER_RAN, "preempted", "lost", "hardware", "idle", "gpu_memory")
"""The causes after which an attempt's run time says nothing of how long such tasks take."""

_ONE_TASK = parse_tasks("1")


class JobSpec:
    """What admission made of a submission. Jobs that were submitted together with equal options share one."""

    def __init__(self, scheduling_class: SchedulingClass, options: JobOptions, settings: RunSettings) -> None:
        self.scheduling_class, self.options, self.settings = scheduling_class, options, settings
        self.request, self.account = scheduling_class.request, scheduling_class.account
        self.dialect = DIALECTS[options.kind]
        self.is_array = bool(options.tasks)
        self.tasks = parse_tasks(options.tasks) if options.tasks else _ONE_TASK
        self.id_count = len(self.tasks) if options.kind == "slurm" else 1
        """How many job ids it takes. Each task of a Slurm array has one of its own."""
        self.all_tasks = TaskSet([(0, len(self.tasks))])
        if options.only_tasks:
            self.all_tasks = TaskSet.within(self.tasks, parse_tasks(options.only_tasks).ranges)

    @property
    def first_task(self) -> int:
        return self.tasks[self.all_tasks.spans[0][0]]

    @cached_property
    def array(self) -> str | None:
        """The tasks that it runs, as text."""
        if self.options.only_tasks:
            return self.all_tasks.format(self.tasks)
        return str(self.tasks) if self.is_array else None

    @cached_property
    def given_options(self) -> Json:
        """The options that differ from their defaults."""
        return self.options.model_dump(exclude_defaults=True)


class JobResult(NamedTuple):
    """The job's latest attempt. In an array, the exit status is that of the first task that failed."""

    started_at: float | None = None
    attempt: int | None = None
    assigned_gpus: list[Json] | None = None
    ended_at: float | None = None
    exit_status: int | None = None
    signal: int | None = None
    reason: str | None = None
    cause: Cause | None = None
    failed_task: int | None = None
    hosts: list[str] | None = None
    ran_s: float | None = None
    """How long the attempt ran, if its task went back to the queue."""


NO_RESULT = JobResult()


class Deferral(NamedTuple):
    """A pause after the runner could not start the job, or after the server has interrupted it."""

    reason: str
    until: float
    pause_s: float
    has_run: bool = False


class FaultRecord(TypedDict):
    """The hardware faults that a job has met."""

    runs: int
    """How many of its attempts they have ended."""
    reason: str
    """That of the last of those."""
    cards: list[str]
    """The GPUs that have lately failed under it, one after another."""
    counted_at: float
    """When the last of them was added."""
    gpu_s: float
    """How much it has run since `cards` was last emptied."""


@dataclass(eq=False, slots=True)
class Job:
    """A job and its tasks. A `TaskSet` holds positions in `spec.tasks`, and not task numbers."""

    id: int
    name: str
    spec: JobSpec
    submitted_at: float
    waiting: TaskSet = NO_TASKS
    held: TaskSet = NO_TASKS
    held_by_manager: TaskSet = NO_TASKS
    """The held tasks that only a manager may release."""
    errored: TaskSet = NO_TASKS
    """The waiting tasks that are in the error state, and do not start until someone clears it."""
    restarted: TaskSet = NO_TASKS
    displaced: TaskSet = NO_TASKS
    """The tasks whose last attempt a hardware fault has ended. They are at the head of the queue."""
    running: dict[int, "Attempt"] = field(default_factory=dict)
    """The attempt of each running task, by task number."""
    vacated_count: int = 0
    """How many of those attempts are vacated."""
    parents: Parents = field(default_factory=dict)
    """The jobs that it still waits for."""
    outcomes: dict[State, int] = field(default_factory=dict)
    """How many tasks have ended in each state."""
    errors: dict[int, str] = field(default_factory=dict)
    """Why tasks are in the error state, by task number. Only the first few are kept."""
    retried: dict[int, int] = field(default_factory=dict)
    """How many retries each unfinished task has used, by task number."""
    result: JobResult = NO_RESULT
    faults: FaultRecord | None = None
    deferral: Deferral | None = None
    final_state: State | None = None
    ended_at: float | None = None
    owner: str = field(init=False)

    def __post_init__(self) -> None:
        self.owner = self.spec.account.user

    @property
    def state(self) -> State:
        return self.final_state or (
            "running" if any(each.may_have_run for each in self.running.values()) else "pending"
        )

    @property
    def begun_count(self) -> int:
        """How many tasks really run. The others in `running` hold resources, and are still being started."""
        return sum(attempt.may_have_run for attempt in self.running.values())

    @property
    def parent_ids(self) -> set[int]:
        return {parent for parents in self.parents.values() for parent in parents}

    @property
    def unfinished(self) -> TaskSet:
        if not self.running:
            return self.waiting
        return self.waiting | TaskSet.of(map(self.spec.tasks.index, self.running))

    def is_unfinished(self, task: int) -> bool:
        return task in self.running or self.spec.tasks.index(task) in self.waiting

    def running_among(self, tasks: TaskSet) -> list["Attempt"]:
        """It takes as long as the smaller of the two, since a command may name thousands of single tasks."""
        numbers = self.spec.tasks
        if len(tasks) < len(self.running):
            return [each for position in tasks if (each := self.running.get(numbers[position]))]
        return [each for task, each in self.running.items() if numbers.index(task) in tasks]

    def has_unfinished(self, tasks: TaskSet) -> bool:
        return bool(tasks & self.waiting or self.running_among(tasks))

    def own_id(self, task: int) -> int:
        return self.spec.tasks.own_id(self.id, task) if self.spec.id_count > 1 else self.id

    def only(self, task: int) -> TaskSet:
        position = self.spec.tasks.index(task)
        return TaskSet([(position, position + 1)])
