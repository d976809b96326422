"""What a job asks for, how it starts and how it ends. These are stored, so a new field needs a default."""

from dataclasses import dataclass, field
from typing import Literal, NamedTuple

State = Literal["pending", "running", "succeeded", "failed", "cancelled"]

Kind = Literal["plain", "batch", "interactive", "slurm"]
"""A job's kind selects its dialect."""
Action = Literal["cancel", "hold", "release", "suspend", "resume", "requeue", "clear", "signal"]
GpuIds = Literal["uuid", "index"]
StopSignal = Literal["INT", "TERM", "KILL", "USR2"]
SignalTarget = Literal["job", "shell", "steps"]
"""All of a task's processes, only its first one, or only the steps that `srun` started in it."""
Notice = Literal["start", "end", "fail", "requeue", "suspend", "limit"]
"""What a job's owner can ask to be told of. `end` includes `fail`, and `fail` includes `limit`."""
# Soft limits that a job takes from its caller: those that training jobs run into.
Limit = Literal["NOFILE", "STACK", "MEMLOCK", "CORE"]
Cause = Literal[
    "runtime",
    "memory",
    "folder",
    "files",
    "input",
    "output",
    "gpu",
    "lost",
    "unstarted",
    "preempted",
    "rerun",
    "error",
    "dependency",
    "hardware",
    "idle",
    "gpu_memory",
]

BEING_STARTED = "it is being started"
"""The reason of a pending job that has its resources, and waits for nothing else."""
IDLE_WARNING = "its GPUs have been idle for"
"""How the reason of a running job begins once the idle policy has warned its owner."""
WHOLE = 1000
"""A card is counted in thousandths."""
_PER_SLOT_LIMITS = ("AS", "DATA", "CPU")


class TaskId(NamedTuple):
    job: int
    number: int


class AttemptId(NamedTuple):
    """One run of a task. A task that is queued again gets the next number."""

    job: int
    task: int
    number: int


class Delivery(NamedTuple):
    """A signal that is only delivered, and ends nothing unless the task lets it."""

    signal: str
    target: SignalTarget = "job"


@dataclass(frozen=True)
class ResourceRequest:
    """The resources that each task of a job needs. All but `slots` and `counted` are for each host."""

    gpus: int = 0
    model: str | None = None
    """A name, or an expression such as `a100|v*`."""
    vendor: str | None = None
    integrated: bool = False
    slots: int = 1
    max_slots: int | None = None
    multi_host: bool = False
    slots_per_host: int | None = None
    gpus_per_slot: bool = False
    gpu_share: int = WHOLE
    gpu_memory_mib: int = 0
    compute_capability: str | None = None
    mig: str | None = None
    memory_mib: int = 0
    slot_memory_mib: int = 0
    runtime_s: int | None = None
    counted: tuple[tuple[str, int], ...] = ()
    hosts: tuple[str, ...] = ()
    """Patterns, of which a host must match one."""
    excluded_hosts: tuple[str, ...] = ()
    """Patterns, of which a host must match none."""
    exclusive: bool = False
    """The task gets all slots and cards of each of its hosts."""

    # The scheduler hashes requests all the time. The hash has a slot, so that `vars` gives only the fields.
    __slots__ = ("__dict__", "_hash")

    def __hash__(self) -> int:
        try:
            return self._hash  # type: ignore[attr-defined, no-any-return]
        except AttributeError:
            object.__setattr__(self, "_hash", value := hash(tuple(vars(self).values())))
            return value

    def __getstate__(self) -> dict[str, object]:
        return vars(self)


@dataclass(frozen=True)
class RunSettings:
    """What a runner must know about a job, and the scheduler need not."""

    uid: int
    image: str | None = None
    limits: dict[str, tuple[int, int]] = field(default_factory=dict)
    """The soft and the hard value of each resource limit, by its name without `RLIMIT_`."""
    memory_mib: int = 0
    slot_memory_mib: int = 0
    soft_runtime_s: int | None = None
    gpu_name: str = "gpu"
    """How the job spelt the GPU resource."""
    every_host: bool = False

    def memory_limit(self, slots: int) -> int:
        """The limit in MiB on a host where the task has that many slots, or 0 if there is none."""
        return max(self.memory_mib, self.slot_memory_mib * slots)

    def hard_limits(self, slots: int) -> dict[str, list[int]]:
        return {
            name: [value * slots if name in _PER_SLOT_LIMITS else value for value in pair]
            for name, pair in self.limits.items()
        }


@dataclass(frozen=True)
class LaunchSpec:
    """What a job runs, and in which environment. Only its owner and managers may read it."""

    command: list[str]
    """The program and its arguments, or only the arguments if there is a script."""
    cwd: str | None
    """The working folder. None stands for the owner's home."""
    environment: dict[str, str] = field(default_factory=dict)
    given_variables: list[str] = field(default_factory=list)
    """The variables that were named at submission, and not just inherited. A rerun must have them."""
    umask: int = 0o022
    merge_output: bool = False
    """Send stderr to stdout's file, which keeps the order of their lines."""
    gpu_ids: GpuIds | None = None
    limits: dict[Limit, int] = field(default_factory=dict)
    stdin: dict[str, int] | None = None
    """A process's pid and descriptor, which the job opens, and that file's device, inode and offset."""
    stdin_stream: bool = False
    """The client sends the job's standard input through the server."""
    terminal: bool = False
    """`stdin` is a terminal, which becomes the job's own."""
    script: str | None = None
    script_file: str | None = None
    shell: str | None = None
    use_shell: bool = False
    """The command is a line for a shell."""
    stdin_path: str | None = None
    stdout_path: str | None = None
    """The output file. An empty path gives the default name, and with None the server keeps the output."""
    stderr_path: str | None = None
    append_output: bool = True
    """Otherwise each attempt empties the output files."""
    volumes: list[str] = field(default_factory=list)
    folder_key: str | None = None
    """It names the copy of `cwd` that travels with the job. It is empty if the image has that folder."""
    origin: dict[str, str] = field(default_factory=dict)
    """Where it was submitted, for the SGE_O_ variables."""
    context: dict[str, str] = field(default_factory=dict)


@dataclass(frozen=True)
class ExitResult:
    exit_status: int | None
    """128+n after signal n; None if the command's status was never learnt."""
    signal: int | None = None
    cancelled: bool = False
    reason: str | None = None
    cause: Cause | None = None
    usage: dict[str, float] = field(default_factory=dict)
    """The fields of getrusage, without the prefix `ru_`."""
    was_warned: bool = False
    """The task had been sent the signal that warns of its run time's end."""

    @property
    def state(self) -> State:
        if self.cancelled:
            return "cancelled"
        return "succeeded" if self.exit_status == 0 and not self.cause else "failed"
