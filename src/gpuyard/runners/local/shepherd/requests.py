"""What the server sends to a shepherd. Only type checkers read this."""

from collections.abc import Sequence
from typing import Any, TypedDict


class Confinement(TypedDict, total=False):
    """How to keep a job from other GPUs without privilege. gpuyard.runners.local.confinement plans it."""

    mounts: list[tuple[Any, ...]]
    """Calls to make in a new mount namespace: `mount` or a function of `os`, and its arguments."""
    allowed: list[str]
    """The only files and folders that Landlock lets the job open."""


class Limits(TypedDict):
    """The limits that can change while the job runs. `TimeLimits` describes them."""

    runtime_s: float | None
    limit_signal: str
    warnings: Sequence[tuple[float, str, str]]


class Hooks(TypedDict):
    """The administrator's programs, which run with the server's rights."""

    prolog: str | None
    epilog: str | None
    timeout_s: float
    environment: dict[str, str]


class ShepherdRequest(TypedDict):
    """One attempt to run. `TaskCommand` and `LaunchSpec` describe the fields that they have too."""

    spare: str
    """The attempt's folder until the shepherd claims it, by renaming it to `spool`."""
    spool: str
    argv: list[str]
    cleanup: list[str] | None
    """A command that runs after the job has failed or was cancelled."""
    environment: dict[str, str]
    user: tuple[int, int, list[int]] | None
    cgroups: Sequence[str]
    """The files by which a process joins the attempt's cgroups."""
    idle_cgroups: Sequence[str]
    """The same for the cgroups in which a launcher waits."""
    confinement: Confinement | None
    folder: str
    umask: int
    scratch: str | None
    scratch_files: dict[str, str]
    stdin: dict[str, int] | None
    stdin_stream: bool
    input_timeout_s: float
    input_cut_off: str
    """The reason of a job that reads on after its input was cut off."""
    terminal: bool
    input: str | None
    outputs: dict[str, tuple[str, str]]
    append_output: bool
    makes_folders: bool
    kept: Sequence[str]
    output_cap: int
    over_cap: str
    """The reason of a job whose output has reached `output_cap` bytes."""
    disk_reserve: int
    """The free bytes that output must leave for the database."""
    path_variables: dict[str, str]
    limits: list[tuple[int, int, int | None]]
    memory_mib: int
    time_limits: Limits
    grace_s: float
    notify_s: float
    hooks: Hooks | None


class LaunchReport(TypedDict, total=False):
    """What a launcher tells its shepherd."""

    job: int
    """The pid of the job's first process."""
    status: int
    usage: list[float]
    failure: tuple[str, str]
    """The cause and the reason for which the job's program was not started."""


class CommandRequest(TypedDict):
    """A command to run inside the job. `CommandSpec` describes the fields that it has too."""

    argv: list[str]
    environment: dict[str, str]
    inherit_environment: bool
    pinned: list[str]
    """The variables that are as the job has them, whatever `environment` says."""
    imposed: dict[str, str]
    """The variables that win even over those."""
    folder: str | None
    terminal: tuple[int, int] | None
    step: int | None
    address: tuple[str, int] | None
    """Start no process, and connect to this."""
    is_in_container: bool
    """The process is Podman, which passes on no signals, and sets the command's tag itself."""


class ControlMessage(TypedDict, total=False):
    """A message on the control FIFO. It has one of these keys."""

    stop: int
    """A signal that ends, suspends or resumes the job. It is sent as one byte, and the rest as JSON lines."""
    signal: tuple[str, str]
    """A signal that is only delivered, and its target: a `SignalTarget`, or `handlers`."""
    time_limits: Limits
    listen: bool
    """Open the socket for commands."""
