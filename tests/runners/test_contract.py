"""What the dispatcher relies on in every runner. tests/lab/test_contract.py runs it on Kubernetes."""

import asyncio
import os
import time
from contextlib import asynccontextmanager
from dataclasses import fields

import pytest

from gpuyard.batch.admission.request import JobOptions
from gpuyard.batch.config.server import Config
from gpuyard.batch.config.users import User
from gpuyard.batch.state.attempt import Attempt
from gpuyard.batch.state.job import Job, JobSpec
from gpuyard.jobs.home import Home
from gpuyard.jobs.types import ExitResult, LaunchSpec, ResourceRequest, RunSettings, TaskId
from gpuyard.runners.local.runner import LocalRunner
from gpuyard.scheduler.cluster import Account, Allocation, SchedulingClass
from gpuyard.scheduler.nodes import Grant
from tests.support.fake_runner import fake_runner
from tests.support.machines import FakeMachine

SCRIPT = "echo x >> runs; until [ -e end ]; do sleep 0.05; done; exit 3"


class ReadOnlyAttempt(Attempt):
    def __setattr__(self, name, value):
        assert not hasattr(self, name), f"the runner has changed Attempt.{name}"
        super().__setattr__(name, value)


def reloaded(attempt, **changes):
    """Another object for the same attempt, such as the dispatcher has after it has read its state again."""
    values = {each.name: getattr(attempt, each.name) for each in fields(Attempt) if each.init}
    return ReadOnlyAttempt(**values | changes)


async def until(condition):
    async with asyncio.timeout(60):
        while not condition():
            await asyncio.sleep(0.02)


class Listener:
    def __init__(self):
        self.reports, self.may_have_run = [], False

    def node_changed(self, node):
        pass

    def node_removed(self, name):
        pass

    def node_failed(self, node, reason):
        self.reports.append((node, "failed", reason))

    def attempt_progress(self, attempt, note):
        pass

    async def attempt_dispatching(self, attempt, gpus=None):
        self.may_have_run = True

    def attempt_exited(self, attempt, result, ended_at):
        self.reports.append((attempt.nonce, result.state, result.exit_status))

    def attempt_not_started(self, attempt, obstacle=None):
        self.reports.append((attempt.nonce, "not started", None))


class Site:
    """A place where one task at a time runs SCRIPT. Subclasses say how to make its runner."""

    def __init__(self, folder):
        self.folder, self.home, self.listener = folder, Home(folder / "home"), Listener()
        self.home.prepare()
        self.launch = LaunchSpec(
            ["/bin/sh", "-c", SCRIPT], str(folder), merge_output=True, stdout_path=os.devnull
        )

    @asynccontextmanager
    async def open(self, *stored):
        runner = self.new_runner()
        async with runner.open(self.listener):
            for attempt in stored:
                runner.recover(
                    reloaded(attempt, may_have_run=self.listener.may_have_run), lambda: self.launch
                )
            yield runner

    def prepare(self, runner):
        scheduling_class = SchedulingClass(
            ResourceRequest(), Account(User.find(os.geteuid()).name, "", "all.q")
        )
        job = Job(1, "job", JobSpec(scheduling_class, JobOptions(), RunSettings(os.geteuid())), time.time())
        grant = Grant(runner.node_source.nodes()[0].name, 1)
        allocation = Allocation.at(time.time(), TaskId(1, 1), scheduling_class, (grant,))
        handle, gpus, _ = runner.prepare(allocation)
        return ReadOnlyAttempt(job, allocation, 1, os.urandom(8).hex(), handle, gpus)

    async def start(self, runner):
        runner.start(attempt := self.prepare(runner), self.launch)
        await until(self.runs)
        return attempt

    def runs(self):
        return (self.folder / "runs").exists() and len((self.folder / "runs").read_text().split())

    def let_end(self, attempt):
        (self.folder / "end").touch()

    async def assert_reported_once(self, runner, attempt, state, exit_status):
        await until(lambda: self.listener.reports)
        # A signal can cross a report, and a release can be repeated.
        runner.signal(reloaded(attempt, stop_signal="KILL"), "KILL")
        for _ in range(2):
            runner.release([reloaded(attempt)])
        await until(lambda: not self.leftovers())
        assert self.listener.reports == [(attempt.nonce, state, exit_status)]


class RunnerContract:
    def test_a_task_runs_once_and_its_exit_is_reported_once(self, site):
        async def scenario():
            async with site.open() as runner:
                attempt = await site.start(runner)
                assert (site.listener.reports, bool(site.leftovers())) == ([], True)
                site.let_end(attempt)
                await site.assert_reported_once(runner, attempt, "failed", 3)

        asyncio.run(scenario())
        assert site.runs() == 1

    def test_a_signal_ends_a_task(self, site):
        async def scenario():
            async with site.open() as runner:
                attempt = await site.start(runner)
                runner.signal(reloaded(attempt, stop_signal="TERM"), "TERM")
                await site.assert_reported_once(runner, attempt, "cancelled", 143)

        asyncio.run(scenario())
        assert site.runs() == 1

    def test_a_task_outlives_its_runner_and_the_next_one_reports_its_exit(self, site):
        async def scenario():
            async with site.open() as runner:
                attempt = await site.start(runner)
            async with site.open(attempt) as runner:
                site.let_end(attempt)
                await site.assert_reported_once(runner, attempt, "failed", 3)

        asyncio.run(scenario())
        assert site.runs() == 1

    def test_an_attempt_that_was_stored_and_never_started_is_given_back(self, site):
        async def scenario():
            async with site.open() as runner:
                attempt = site.prepare(runner)
            async with site.open(attempt) as runner:
                await site.assert_reported_once(runner, attempt, "not started", None)

        asyncio.run(scenario())
        assert not site.runs()


class FakeSite(Site):
    def __init__(self, folder):
        super().__init__(folder)
        self.runner, self._started = fake_runner(1), set()

    def new_runner(self):
        return self.runner

    def runs(self):
        self._started |= self.runner.running.keys()
        return len(self._started)

    def let_end(self, attempt):
        self.runner.end(attempt, ExitResult(3))

    def leftovers(self):
        return self.runner.running


class LocalSite(Site):
    def __init__(self, folder):
        super().__init__(folder)
        self._machine = FakeMachine(folder / "machine")

    def new_runner(self):
        return LocalRunner(self.home, Config(), str(self._machine.root), 1)

    def leftovers(self):
        return list(self.home.spool.glob("1.*"))


class TestFakeRunner(RunnerContract):
    @pytest.fixture
    def site(self, tmp_path):
        return FakeSite(tmp_path)


class TestLocalRunner(RunnerContract):
    @pytest.fixture(params=["with memfd_create", "without it, as on conda's Python"])
    def site(self, request, tmp_path, monkeypatch):
        if request.param.startswith("without"):
            monkeypatch.delattr(os, "memfd_create", raising=False)
        yield LocalSite(tmp_path)
        (tmp_path / "end").touch()
