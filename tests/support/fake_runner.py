"""A complete runner for made-up nodes. A task on them runs until it is signalled, or a test ends it.

tests/batch/test_dispatcher.py checks that it has every method of the interfaces, with the same signature.
"""

import asyncio
import os
import time
from collections.abc import AsyncIterator, Callable, Iterable, Sequence
from contextlib import asynccontextmanager, closing
from pathlib import Path

from gpuyard.batch.caller import Caller
from gpuyard.batch.config.server import Config
from gpuyard.batch.config.users import User
from gpuyard.batch.dispatcher import Dispatcher
from gpuyard.batch.runner import (
    Capabilities,
    NodeDetails,
    OutputLocations,
    PreparedStart,
    Runner,
    RunnerListener,
)
from gpuyard.batch.service import JobService
from gpuyard.batch.state.attempt import Attempt, Signal
from gpuyard.batch.state.job import Job
from gpuyard.batch.storage.jobs import Store
from gpuyard.common.json_types import Json
from gpuyard.jobs.types import AttemptId, ExitResult, LaunchSpec, RunSettings, SignalTarget
from gpuyard.repair.board import RepairBoard
from gpuyard.scheduler.cluster import Allocation
from gpuyard.scheduler.nodes import Card, Node, Shape
from gpuyard.scheduler.schedule import IdleWorkers
from tests.support.stores import prepare_database

LAUNCH = {"command": ["true"], "cwd": "/"}
_SUCCESS = ExitResult(0)


def h100_nodes(count: int) -> list[Node]:
    shape = Shape(64, 1 << 20, tuple(Card(str(number), "nvidia", "H100") for number in range(8)))
    return [Node(f"n{number}", shape) for number in range(count)]


class FakeNodes:
    arch = "lx-amd64"

    def __init__(self, nodes: Iterable[Node]) -> None:
        self.by_name = {node.name: node for node in nodes}
        self.repairs = RepairBoard()

    def nodes(self) -> list[Node]:
        return list(self.by_name.values())

    def current_name(self, name: str) -> str:
        return name

    def load(self, node: str) -> Json:
        return {"load": None}

    def describe(self, node: str) -> NodeDetails:
        return {"pool": None, "gpus": [], "links": [], "history": []}

    async def refresh(self, config: Config) -> None:
        pass

    async def refresh_idle_gpus(self) -> None:
        pass


class FakeRunner:
    capabilities = Capabilities("made-up", spans_nodes=True)
    listener: RunnerListener

    def __init__(self, nodes: FakeNodes) -> None:
        self.node_source = nodes
        self.running: dict[AttemptId, Attempt] = {}
        self.delivered: list[tuple[AttemptId, str, SignalTarget]] = []
        self.limits: dict[AttemptId, int | None] = {}
        self.has_started = asyncio.Event()

    def end(self, attempt: Attempt, result: ExitResult = _SUCCESS) -> None:
        del self.running[attempt.id]
        self.listener.attempt_exited(attempt, result, time.time())

    @asynccontextmanager
    async def open(self, listener: RunnerListener) -> AsyncIterator[None]:
        self.listener = listener
        yield

    def problem(self) -> str | None:
        return None

    def validate(self, settings: RunSettings) -> None:
        pass

    def validate_launch(self, settings: RunSettings, launch: Json) -> list[str]:
        return []

    def idle_workers(self) -> IdleWorkers:
        return {}

    def prepare(self, start: Allocation) -> PreparedStart | None:
        return PreparedStart(
            "made-up",
            [{"id": card, "node": grant.node} for grant in start.grants for card in grant.cards],
            may_have_run=True,
        )

    def start(self, attempt: Attempt, launch: LaunchSpec) -> None:
        self.running[attempt.id] = attempt
        self.has_started.set()

    def recover(self, attempt: Attempt, launch: Callable[[], LaunchSpec]) -> None:
        if attempt.id not in self.running:
            self.listener.attempt_not_started(attempt)

    def signal(self, attempt: Attempt, name: Signal) -> None:
        if name not in ("STOP", "CONT") and attempt.id in self.running:
            self.end(attempt, ExitResult(143, 15, cancelled=True))

    def send_signal(self, attempt: Attempt, name: str, target: SignalTarget) -> None:
        self.delivered.append((attempt.id, name, target))

    def update_limits(self, attempt: Attempt) -> None:
        self.limits[attempt.id] = attempt.job.spec.request.runtime_s

    def check_reachable(self, attempt: Attempt) -> None:
        pass

    def release(self, ended: Sequence[Attempt]) -> None:
        pass

    def locate_output(self, job: Job, task: int, launch: LaunchSpec, host: str) -> OutputLocations:
        return {"files": {}, "kept": ["stdout", "stderr"]}


@asynccontextmanager
async def open_dispatcher(
    database: Path, runner: Runner, config: Config | None = None
) -> AsyncIterator[Dispatcher]:
    prepare_database(database)
    with closing(Store(database)) as store:
        dispatcher = Dispatcher(store, config or Config(), runner)
        async with runner.open(dispatcher):
            dispatcher.recover()
            yield dispatcher


def someone(name: str) -> User:
    """A user who is not a manager."""
    return User(name, os.geteuid() + 1, 100, "/", "/bin/sh", (("users", 100),))


def service_of(dispatcher: Dispatcher, user: User | None = None) -> JobService:
    """By default for the user who runs the tests, who is a manager."""
    return JobService(dispatcher, Caller(user or User.find(os.geteuid()), dispatcher.config.managers))


def fake_runner(node_count: int) -> FakeRunner:
    return FakeRunner(FakeNodes(h100_nodes(node_count)))
