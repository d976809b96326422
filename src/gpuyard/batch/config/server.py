"""The server's config.toml."""

from collections import Counter
from collections.abc import Callable, Collection, Iterator
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Annotated, Literal, Self

from pydantic import Field, ValidationError, field_validator, model_validator

from gpuyard.batch.config.fields import Duration, Hosts, Names
from gpuyard.batch.config.kubernetes import KubernetesConfig, Name, Table, UserConfig
from gpuyard.batch.config.repair import RepairLimits
from gpuyard.batch.config.slurm import SlurmConfig
from gpuyard.common.errors import GpuyardError
from gpuyard.common.sample_times import DEFAULT_SAMPLE_S
from gpuyard.common.text import nearest
from gpuyard.health.repair_policy import Mode
from gpuyard.jobs.resource_lists import split_resources
from gpuyard.jobs.resources import MULTI_HOST_PES, ONE_HOST_PES, RESERVED_NAMES, interpret
from gpuyard.jobs.types import GpuIds
from gpuyard.scheduler.policy import HOUR_S, Policy, Quota
from gpuyard.spec.problems import KeyPath, Problem
from gpuyard.spec.settings_file import load_settings

DEFAULT_QUEUE = "all.q"

Shares = Annotated[float, Field(gt=0)]


class Restricted(Table):
    groups: Names = ()
    """The Unix groups that may use it. Without `groups` and `members`, everyone may."""
    members: Names = ()
    """The users who may use it, besides those in `groups`."""


class QueueConfig(Restricted):
    projects: Names = ()
    """The projects whose jobs it takes. By default it takes every job."""
    hosts: Hosts = ()
    """Names, patterns, ranges such as `gpu[01-16]`, or `@` and a host group. By default all."""
    priority: int = 0
    """A priority that is added to that of each job in the queue."""
    h_rt: Duration = None
    """The longest run time that a job may ask for, and the default: seconds, or "h:m:s" in quotes."""
    resources: str = ""
    """Defaults for `-l`, such as "gpu=1"."""
    rerun: bool = False
    """The default for `-r`: whether a submitted job may be preempted and run again."""
    idle_warn: Duration = None
    """Warn a job's owner once it has used none of its GPUs for this long: seconds, or "h:m:s" in quotes."""
    idle_stop: Duration = None
    """Once they have been idle for this long, stop the job as soon as another could start on them."""
    idle_action: Literal["end", "requeue"] = "end"
    """What `idle_stop` does. A job that is not rerunnable is always ended."""
    idle_below_percent: float = Field(default=1, gt=0, le=100)
    """A GPU that is less busy than this counts as idle."""

    @model_validator(mode="after")
    def _warns_before_stopping(self) -> Self:
        if self.idle_stop and not (self.idle_warn and self.idle_warn < self.idle_stop):
            raise ValueError("idle_stop needs a shorter idle_warn, so that the owner is warned first")
        return self


class ParallelEnvironment(Table):
    allocation: Literal["one_host", "fill_up"] | Annotated[int, Field(ge=1)] = "one_host"
    """`one_host` keeps all slots on one host, `fill_up` fills host after host, and a number is per host."""
    gpus_per_slot: bool | None = None
    """Overrides the top-level `gpus_per_slot` for this parallel environment."""
    every_host: bool = False
    """The job's script runs on each of its hosts, as torchrun needs, and not on the first alone."""

    @field_validator("allocation", mode="wrap")
    @classmethod
    def _one_message(cls, value: object, handler: Callable[[object], object]) -> object:
        try:
            return handler(value)
        except ValidationError as error:
            raise ValueError('must be "one_host", "fill_up", or the slots on each host') from error


class CountedResource(Table):
    count: int = Field(default=0, ge=0)
    """How many there are."""
    ids: tuple[Name, ...] = ()
    """Names for the units, in place of `count`. A job finds those that it got in `SGE_HGR_NAME`."""
    per_host: bool = False
    """Count it on each host. By default it is counted over the whole cluster."""
    per_slot: bool = False
    """A request is multiplied by the job's slots."""

    @property
    def total(self) -> int:
        return len(set(self.ids)) or self.count


class Project(Restricted):
    shares: Shares = 1
    """Its weight against other projects. Jobs without a project form one more, with one share."""
    default: bool = False
    """Its members' jobs count towards it without `-P`."""
    users: dict[str, Shares] = Field(default_factory=dict)
    """Users' shares within this project, in place of their top-level ones."""


class QuotaConfig(Table):
    per: Literal["user", "project", "all"] = "user"
    """Who gets the allowance: each user, each project, or all of them together."""
    users: Names = ("*",)
    """Patterns for the users that the quota applies to. A job must also match `projects` and `queues`."""
    projects: Names = ("*",)
    """Patterns for the projects that the quota applies to."""
    queues: Names = ("*",)
    """Patterns for the queues that the quota applies to."""
    gpus: float | None = Field(default=None, ge=0)
    """The most GPUs at one time."""
    slots: int | None = Field(default=None, ge=0)
    """The most CPU slots at one time."""
    jobs: int | None = Field(default=None, ge=0)
    """The most running jobs. Each task of an array is one."""
    gpu_hours: float | None = Field(default=None, ge=0)
    """The most GPU-hours within the last `days` days."""
    days: int = Field(default=30, ge=1, le=366)
    """The period of `gpu_hours`, in whole UTC days that include today."""


_PLAIN_QUEUE = QueueConfig()


class Config(Table):
    version: int = Field(default=1, ge=1, le=1)
    """The version of this format."""
    slots: int | None = Field(default=None, ge=1)
    """This machine's CPU slots; by default its usable cores. `serve --slots` overrides it."""
    memory_mib: int | None = Field(default=None, ge=1)
    """The memory that jobs can set aside on this machine; by default all of it."""
    gpu_ids: GpuIds = "uuid"
    """How `CUDA_VISIBLE_DEVICES` names GPUs, unless a job says."""
    gpus_per_slot: bool = False
    """Multiply `-l gpu` by the slots of `-pe`."""
    gpu_fractions: bool = False
    """Let jobs that ask for less than one GPU share a card, each held to its share of the memory."""
    kill_grace_s: float = Field(default=5, ge=0, le=86400)
    """Seconds from the first signal to SIGKILL."""
    max_grace_s: float = Field(default=600, ge=0, le=86400)
    """The longest grace period that a job may ask for, and the longest warning before a preemption."""
    max_gpu_faults: int = Field(default=3, ge=1)
    """A job is stopped once this many GPUs have failed under it, one after another."""
    notify_s: float = Field(default=60, ge=0, le=86400)
    """Seconds from the SIGUSR2 of `-notify` to SIGKILL."""
    notify_command: tuple[Annotated[str, Field(pattern="^[^\0]*$")], ...] = ()
    """The program, with its arguments, that sends the notices of `-m` and `--mail-type`."""
    notify_timeout_s: float = Field(default=60, gt=0, le=86400)
    """`notify_command` is killed after this long."""
    prolog: str | None = Field(default=None, pattern="^/")
    """A program that runs before each task. If it fails, the node is drained and the task waits."""
    epilog: str | None = Field(default=None, pattern="^/")
    """A program that runs after each task. If it fails, the node is drained."""
    prolog_timeout_s: float = Field(default=300, gt=0, le=86400)
    """The prolog or the epilog is killed after this long, and has then failed."""
    idle_exit_s: float = Field(default=600, gt=0)
    """A server that was started on demand ends after one to two times this without jobs or requests."""
    rescan_s: float = Field(default=60, gt=0)
    """Seconds between scans of the GPUs."""
    sample_s: float = Field(default=DEFAULT_SAMPLE_S, ge=0.05, le=3600)
    """Seconds between samples of what each job uses."""
    repair: Mode = "off"
    """The most that a node may do by itself to repair a GPU. An agent's own `repair` comes first."""
    keep_output_days: float | None = Field(default=None, gt=0)
    """Delete the output that the server keeps this long after its whole job ended. By default it stays."""
    keep_records_days: float | None = Field(default=None, ge=1)
    """Delete a job's records and output this long after it ended. Usage totals stay, and by default all."""
    copy_output_mib: int = Field(default=256, ge=1)
    """On a cluster with PostgreSQL, how much of a task's output and files is copied there for a standby."""
    backup_hours: float | None = Field(default=None, ge=0)
    """Hours between backups, or 0 for none. By default 24 on a shared server, and 0 on a private one."""
    backup_folder: str = Field(default="backups", pattern="^[^\0]+$")
    """Where those go, in the server's home unless the path is absolute. Choose another disk if you can."""
    keep_backups: int = Field(default=7, ge=1)
    """How many of those stay."""
    max_output_mib: int = Field(default=102400, ge=1)
    """The most output that the server keeps for one job, and at most half of its disk. A job fails there."""
    max_jobs: int = Field(default=1_000_000, ge=1)
    """The most jobs that may be pending or running. An array is one job."""
    shell: str | None = None
    """The shell for scripts without `#!` or `-S`, and for `-b y`. By default it is `/bin/bash`."""
    scratch: str = Field(default="/tmp", pattern="^/")
    """Where each task gets its `TMPDIR`. Every user must be able to write there."""
    cgroups: bool = True
    """The system service confines each task to its GPUs, or refuses to start. A change needs a restart."""
    confine_gpus: bool = True
    """A private server keeps each task from the GPUs that are not its own."""
    managers: Names = ()
    """Users who may change any job and the server, besides root; `@name` is a Unix group."""
    half_life_days: float = Field(default=7, gt=0)
    """The age at which past usage counts half as much in fair share."""
    slot_weight: float = Field(default=0.05, ge=0)
    """What an hour of a CPU slot counts in fair share, in GPU-hours."""
    reservations: int = Field(default=16, ge=1)
    """How many different waiting requests get resources reserved, so that later jobs can't delay them."""
    guess_margin: float = Field(default=2, gt=0)
    """A job may use GPUs that are reserved for another if they would stay idle for this many times its
    guessed run time. With more, fewer jobs pass a reservation. A million as good as turns guessing off."""
    patience_hours: float = Field(default=48, ge=0)
    """How long a reservation waits for the same running jobs before it moves to other nodes."""
    preempt: bool = False
    """Let a job that can't start preempt rerunnable jobs of lower priority, which are queued again."""
    aliases: dict[Name, str] = Field(default_factory=dict)
    """Your names for `-l`. Each is a known resource; a list such as "gpu={},ncpus=8", where {} stands for
    the value; or "", to be accepted with a warning."""
    host_groups: dict[Name, Hosts] = Field(default_factory=dict)
    """Each group's hosts, for a queue's `hosts` and for `-q '*@@NAME'`."""
    queues: dict[Name, QueueConfig] = Field(default_factory=dict)
    """A queue, for `-q`. `all.q` always exists, and a table of that name restricts it."""
    parallel_environments: dict[Name, ParallelEnvironment] = Field(default_factory=dict)
    """A name for `-pe`, besides those that are built in."""
    resources: dict[Name, CountedResource] = Field(default_factory=dict)
    """Something that jobs ask for with `-l` and that is counted, such as a licence."""
    projects: dict[Name, Project] = Field(default_factory=dict)
    """A project, for `-P`."""
    shares: dict[str, Shares] = Field(default_factory=dict)
    """Each user's weight in fair share. Whoever is not named has 1."""
    quotas: tuple[QuotaConfig, ...] = ()
    """A limit on the jobs that match it."""
    users: dict[Name, UserConfig] = Field(default_factory=dict)
    """Users that the server's machine does not know, and who signs in as whom."""
    slurm: SlurmConfig = SlurmConfig()
    """What the names in Slurm's options stand for."""
    repair_limits: RepairLimits = RepairLimits()
    """What keeps repairs from making things worse."""
    kubernetes: KubernetesConfig = KubernetesConfig()
    """How jobs run on a cluster."""

    @model_validator(mode="after")
    def _names_are_known(self) -> Self:
        if clashes := self.resources.keys() & RESERVED_NAMES:
            raise ValueError(f"resources: {min(clashes)} is built in; choose another name")
        subjects = [subject for user in self.users.values() for subject in set(user.subjects)]
        if twice := [subject for subject, count in Counter(subjects).items() if count > 1]:
            raise ValueError(f"users: {twice[0]} is a subject of two users; keep one")
        for name, user in self.users.items():
            if missing := set(user.projects) - self.projects.keys():
                raise ValueError(f"users.{name}: there is no [projects.{min(missing)}]; add it")
        if (default := self.slurm.default_partition) and default not in self.all_queues:
            raise ValueError(f"slurm.default_partition: there is no [queues.{default}]; add it")
        lists = {f"aliases.{name}": {name: "1"} for name in self.aliases}
        lists |= {f"queues.{name}": split_resources(each.resources) for name, each in self.queues.items()}
        for key, resources in lists.items():
            try:
                unknown = interpret(resources, lambda _: False, self.aliases, self.resources).unknown
            except GpuyardError as error:
                raise ValueError(f"{key}: {error}") from error
            if unknown:
                raise ValueError(f"{key}: it names an unknown resource; `qconf -sc` lists them")
        return self

    @property
    def all_queues(self) -> dict[str, QueueConfig]:
        return {DEFAULT_QUEUE: _PLAIN_QUEUE, **self.queues}

    @property
    def all_environments(self) -> dict[str, ParallelEnvironment]:
        return {
            **dict.fromkeys(ONE_HOST_PES, ParallelEnvironment()),
            **dict.fromkeys(MULTI_HOST_PES, ParallelEnvironment(allocation="fill_up")),
            "torch": ParallelEnvironment(allocation="fill_up", every_host=True),
            **self.parallel_environments,
        }

    def counts(self, per_host: bool) -> dict[str, int]:
        return {name: each.total for name, each in self.resources.items() if each.per_host == per_host}

    def policy(self) -> Policy:
        users = {name: self.shares | project.users for name, project in self.projects.items()}
        return Policy(
            project_shares={name: project.shares for name, project in self.projects.items()},
            user_shares={
                (project, user): shares
                for project, table in {"": self.shares, **users}.items()
                for user, shares in table.items()
            },
            slot_weight=self.slot_weight,
            quotas=tuple(Quota(**dict(quota)) for quota in self.quotas),
            reservations=self.reservations,
            guess_margin=self.guess_margin,
            patience_s=self.patience_hours * HOUR_S,
            preempt=self.preempt,
        )


def load_config(path: Path) -> Config:
    return load_settings(path, Config, likely_mistakes) if path.exists() else Config()


def likely_mistakes(config: Config) -> Iterator[Problem]:
    """Settings that are valid, but would silently not do what was meant."""
    tables: dict[KeyPath, tuple[dict[str, float], Collection[str]]] = {
        ("shares",): (config.shares, Config.model_fields)
    }
    for name, project in config.projects.items():
        tables["projects", name, "users"] = project.users, Project.model_fields | Config.model_fields
    for path, (users, keys) in tables.items():
        for key in sorted((users.keys() & keys) - config.users.keys()):
            yield Problem((*path, key), "would be a user here; move the line above this table's [header]")
    for index, quota in enumerate(config.quotas):
        # A name that is like no known one may be a simulated trace's.
        for key, known in (("queues", config.all_queues), ("projects", config.projects)):
            for pattern in (each.removeprefix("!") for each in getattr(quota, key)):
                close = nearest(pattern, known, cutoff=0.7)
                if close and not any(fnmatchcase(name, pattern) for name in known):
                    yield Problem(("quotas", index, key), f"none is named {pattern}", close)
