"""The interfaces between the dispatcher and a runner, which starts tasks as processes or as pods."""

from collections.abc import Awaitable, Callable, Mapping, Sequence
from contextlib import AbstractAsyncContextManager
from typing import NamedTuple, Protocol, TypedDict, runtime_checkable

from gpuyard.batch.config.server import Config
from gpuyard.batch.config.users import User
from gpuyard.batch.state.attempt import Attempt, Signal
from gpuyard.batch.state.job import Job
from gpuyard.common.errors import GpuyardError
from gpuyard.common.json_types import Json
from gpuyard.jobs.commands import CommandId, CommandOutput, CommandSpec
from gpuyard.jobs.spool import Stream
from gpuyard.jobs.types import ExitResult, LaunchSpec, RunSettings, SignalTarget
from gpuyard.repair.board import RepairBoard
from gpuyard.scheduler.cluster import Allocation
from gpuyard.scheduler.nodes import Node
from gpuyard.scheduler.schedule import IdleWorkers

INPUT_TIMEOUT_S = 60.0
"""Streamed input counts as cut off when its client has been silent for this long."""
INPUT_CUT_OFF = "its standard input was cut off before the end"


class NotReadyError(GpuyardError):
    """The runner can't reach the task for the moment, and the caller should ask again."""


class Capabilities(NamedTuple):
    engine: str
    """The name under which the API reports the runner."""
    spans_nodes: bool
    fault_wait_s: float = 0
    """How long after a task has failed a node may still report the fault of a GPU that was the cause."""


class PreparedStart(NamedTuple):
    """What is stored with an attempt before it starts. `Attempt` describes the fields."""

    runner_handle: str
    gpus: list[Json]
    may_have_run: bool = False


class OutputLocations(TypedDict):
    files: dict[str, tuple[str, str]]
    """For each stream that goes to a file: its path, and its name if that path is a folder."""
    kept: list[Stream]
    """The streams that the server keeps."""


class NodeDetails(TypedDict):
    pool: str | None
    gpus: list[Json]
    links: list[Json]
    history: list[Json]


class NodeSource(Protocol):
    """The inventory of the nodes that a runner uses."""

    @property
    def arch(self) -> str: ...

    @property
    def repairs(self) -> RepairBoard: ...

    def nodes(self) -> Sequence[Node]: ...

    def current_name(self, name: str) -> str:
        """The present name of a node that was stored under this name."""

    def load(self, node: str) -> Json:
        """The node's processors, load and memory, for `qhost`."""

    def describe(self, node: str) -> NodeDetails: ...

    async def refresh(self, config: Config) -> None: ...

    async def refresh_idle_gpus(self) -> None:
        """Check who uses the GPUs, so that the job that is submitted next can start at once."""


class RunnerListener(Protocol):
    """Takes a runner's reports. One that is repeated, or is about an earlier attempt, is ignored."""

    def node_changed(self, node: Node) -> None: ...

    def node_removed(self, name: str) -> None: ...

    def node_failed(self, node: str, reason: str) -> None:
        """Drain the node until a manager resumes it. Call this before the report on the attempt."""

    def attempt_progress(self, attempt: Attempt, note: str | None) -> None: ...

    def attempt_dispatching(self, attempt: Attempt, gpus: list[Json] | None = None) -> Awaitable[None]:
        """Sets `may_have_run`, unless `prepare` has. The runner awaits this before it lets the task begin.

        `gpus` replaces the attempt's, if the runner knows only now which cards it has got.
        """

    def attempt_exited(self, attempt: Attempt, result: ExitResult, ended_at: float) -> None: ...

    def attempt_not_started(self, attempt: Attempt, obstacle: str | None = None) -> None:
        """Nothing of the task has run, and it goes back to the queue.

        With an obstacle, such as a full disk, the job shows that as its reason and is tried after a pause.
        """


class Runner(Protocol):
    """Starts and signals attempts, and never changes one. Each ends with one report to the listener."""

    capabilities: Capabilities

    @property
    def node_source(self) -> NodeSource: ...

    def open(self, listener: RunnerListener) -> AbstractAsyncContextManager[None]:
        """The runner works inside this context. Running tasks go on after it is left."""

    def problem(self) -> str | None:
        """Why the runner can't work at all for now. The health check reports it."""

    def validate(self, settings: RunSettings) -> None:
        """Refuse a job that this runner could not start."""

    def validate_launch(self, settings: RunSettings, launch: Json) -> list[str]:
        """Do the same for the given fields of a `LaunchSpec`, and return warnings."""

    def idle_workers(self) -> IdleWorkers: ...

    def prepare(self, start: Allocation) -> PreparedStart | None:
        """Reserve what the task needs. None means not yet: the runner will report a change of the node."""

    def start(self, attempt: Attempt, launch: LaunchSpec) -> None:
        """Start an attempt that is on disk. If this raises, nothing of the task may have started.

        `RefusedError` and `ForbiddenError` fail the task. Any other error is an obstacle, and it waits.
        """

    def recover(self, attempt: Attempt, launch: Callable[[], LaunchSpec]) -> None:
        """Take over an attempt that an earlier server stored."""

    def signal(self, attempt: Attempt, name: Signal) -> None: ...

    def send_signal(self, attempt: Attempt, name: str, target: SignalTarget) -> None:
        """Deliver a signal, named without SIG. No KILL follows, and the task does not count as cancelled."""

    def update_limits(self, attempt: Attempt) -> None:
        """The job's spec has a new run time. A warning whose new time is still to come is sent again."""

    def check_reachable(self, attempt: Attempt) -> None:
        """Refuse if the attempt can take neither a signal that does not end it, nor a new limit."""

    def release(self, ended: Sequence[Attempt]) -> None:
        """Free what these attempts held, now that their ends are on disk, and all that was only prepared.

        An attempt may be named again when its job ends.
        """

    def locate_output(self, job: Job, task: int, launch: LaunchSpec, host: str) -> OutputLocations: ...


@runtime_checkable
class StreamedInput(Protocol):
    """A runner that can give a task the standard input that its client sends, as `stdin_stream` asks.

    The task sees the end of its input only after `is_last`, whatever else dies. Input is cut off by a gap in
    the offsets or by `INPUT_TIMEOUT_S`. A task that reads on after that is killed, with the cause `input`.
    """

    async def write_input(self, attempt: Attempt, offset: int, data: bytes, is_last: bool) -> int | None:
        """Pass on as much of `data` as fits within a few seconds, and return how many bytes that was.

        `data` begins at `offset` in the input, and may repeat earlier bytes, which count as passed on. Empty
        data says that the client lives, or with `is_last` ends the input. None means that the task can't
        take even that yet. The client sends again whatever was not taken.
        """


@runtime_checkable
class TravellingFolders(Protocol):
    """A runner whose tasks may not see the submitter's files, so that their folder has to travel."""

    def check_folder(self, user: User, launch: Json) -> list[str]:
        """Refuse a launch whose files can't be delivered, or raise `FolderNeededError`. Returns warnings."""


@runtime_checkable
class TerminalInput(Protocol):
    """A runner whose tasks get their terminal's input through the server."""

    def feed(self, attempt: Attempt, typed: bytes, size: tuple[int, int] | None) -> None:
        """`size` is the terminal's rows and columns."""


@runtime_checkable
class JobCommands(Protocol):
    """A runner that can run further commands inside a running attempt. They end with it.

    A command's state is kept beside the task, so a new server goes on where the last one stopped, and every
    call can be repeated. A call raises `NotReadyError`, `NotFoundError` if there is no such command, or
    `RefusedError`.
    """

    async def start_command(
        self, attempt: Attempt, launch: LaunchSpec, command: CommandId, spec: CommandSpec
    ) -> None: ...

    async def read_command(
        self, attempt: Attempt, command: CommandId, offsets: Mapping[Stream, int], wait_s: float
    ) -> CommandOutput:
        """Wait for output from the offsets on, or for the end. What lies before them may be forgotten."""

    async def write_command(
        self, attempt: Attempt, command: CommandId, offset: int, data: bytes, is_last: bool
    ) -> int:
        """Pass on input as `StreamedInput.write_input` does. It is refused once nothing can read it."""

    async def signal_command(self, attempt: Attempt, command: CommandId, name: str) -> None:
        """Send a signal, named without SIG, to all of the command's processes."""

    async def resize_command(self, attempt: Attempt, command: CommandId, size: tuple[int, int]) -> None: ...

    async def close_command(self, attempt: Attempt, command: CommandId) -> None:
        """Forget the command. If it still runs it gets HUP, and KILL after the job's grace period.

        A job that is already being stopped sends no more signals, so that its steps can still save.
        """

    async def running_steps(self, attempt: Attempt) -> dict[CommandId, int]:
        """The step of each command that has one and has not ended."""
