"""The dispatcher, its state and its store, over a fake runner."""

import asyncio
import inspect
import logging
import time
from unittest.mock import patch

import pytest

from gpuyard.batch import dispatcher as module
from gpuyard.batch.admission.request import JobOptions
from gpuyard.batch.caller import Caller
from gpuyard.batch.runner import NodeSource, PreparedStart, Runner, RunnerListener
from gpuyard.batch.service import Submission
from gpuyard.batch.views.accounting import AccountingQueries
from gpuyard.batch.views.forecast import Forecast
from gpuyard.batch.views.job_pages import JobPages
from gpuyard.batch.views.jobs import JobQueries
from gpuyard.batch.views.tasks import TaskQueries
from gpuyard.batch.views.usage import Period, UsageQueries
from gpuyard.common.background import start_background
from gpuyard.common.errors import ForbiddenError, StorageError
from gpuyard.jobs.types import ExitResult
from tests.batch.queue import with_queue
from tests.support.fake_runner import (
    LAUNCH,
    FakeNodes,
    FakeRunner,
    service_of,
    someone,
)


@pytest.mark.parametrize(
    ("interface", "implementation"),
    [(Runner, FakeRunner), (NodeSource, FakeNodes), (RunnerListener, module.Dispatcher)],
)
def test_the_fake_runner_and_the_dispatcher_implement_their_whole_interfaces(interface, implementation):
    methods = {
        name: each for name, each in vars(interface).items() if inspect.isfunction(each) and name[0] != "_"
    }
    assert len(methods) > 4
    for name, method in methods.items():
        assert (
            inspect.signature(getattr(implementation, name)).parameters
            == inspect.signature(method).parameters
        )


@with_queue
async def test_an_exit_that_is_reported_twice_counts_once(queue):
    await queue.submit(3, gpus=8)
    first = queue.attempt(1)
    queue.runner.end(first)
    queue.dispatcher.attempt_exited(first, ExitResult(1), time.time())
    assert await queue.states() == ["succeeded", "running", "pending"]
    queue.dispatcher.attempt_exited(first, ExitResult(1), time.time())
    queue.runner.end(queue.attempt(2))
    assert await queue.states() == ["succeeded", "succeeded", "running"]
    assert UsageQueries(queue.dispatcher).rows(Period.of(1))[0]["tasks"] == 2


@with_queue
async def test_a_late_report_does_not_touch_the_tasks_next_attempt(queue):
    job = await queue.submit()
    withdrawn = queue.attempt(job)
    for _ in range(2):
        queue.dispatcher.attempt_not_started(withdrawn)
        await queue.step()
    second = queue.attempt(job)
    queue.dispatcher.attempt_exited(withdrawn, ExitResult(1), time.time())
    assert (await queue.states(), second.id, queue.attempt(job)) == (["running"], withdrawn.id, second)
    assert queue.dispatcher.feed.totals["started", ""] == 2


@pytest.mark.parametrize("method", ["prepare", "start"])
@with_queue
async def test_an_exception_while_starting_one_attempt_affects_no_other_job(queue, method):
    real, calls = getattr(queue.runner, method), []

    def fail_the_second(*arguments):
        calls.append(arguments)
        if len(calls) == 2:
            raise KeyError("a bug")
        return real(*arguments)

    setattr(queue.runner, method, fail_the_second)
    await queue.submit(5, gpus=2)
    assert await queue.states() == ["running", "pending", "running", "running", "running"]
    assert queue.jobs.job(2)["reason"] == "it could not be started, and will be tried again: 'a bug'"
    queue.runner.has_started.clear()
    queue.runner.end(queue.attempt(1))
    await queue.runner.has_started.wait()
    assert (queue.attempt(2).number, queue.jobs.job(2)["reason"]) == (1, None)


@with_queue
async def test_only_a_refusal_of_the_job_itself_fails_it_unrun(queue):
    with patch.object(
        queue.runner, "start", side_effect=[OSError(28, "No space"), ForbiddenError("no such user")]
    ):
        await queue.submit(2)
        assert await queue.states() == ["pending", "failed"]


@with_queue
async def test_a_job_is_running_only_once_its_task_has_been_handed_over(queue):
    with patch.object(queue.runner, "prepare", return_value=PreparedStart("pod", [])):
        job = await queue.submit()
    queue.dispatcher.attempt_progress(queue.attempt(job), "its image is being pulled")
    view = queue.jobs.job(job)
    assert (view["state"], view["reason"], view["started_at"]) == (
        "pending",
        "its image is being pulled",
        None,
    )
    assert (view["tasks"]["pending"], view["tasks"]["running"]) == (1, 0)
    assert queue.jobs.tasks(bool, False)["rows"][0][6] == "t"
    await queue.dispatcher.attempt_dispatching(queue.attempt(job))
    assert [each["id"] for each in await queue.jobs.jobs(0, None, False, None, "running")] == [job]


@pytest.mark.parametrize("failing", [1, 2, 3])
@with_queue
async def test_an_arrays_status_is_that_of_its_failed_task_and_not_of_a_cancelled_one(queue, failing):
    job = await queue.submit(tasks="1-3")
    for attempt in list(queue.runner.running.values()):
        queue.runner.end(
            attempt, ExitResult(4) if attempt.task == failing else ExitResult(143, 15, cancelled=True)
        )
    assert (await queue.states(), queue.jobs.job(job)["exit_status"]) == (["failed"], 4)


@with_queue
async def test_an_owner_cant_undo_what_a_manager_did_even_after_a_restart(queue):
    owner = service_of(queue.dispatcher, someone("user1"))
    await owner.submit([Submission("job", JobOptions(gpus=8), LAUNCH)] * 2)
    for action, job in (("suspend", "1"), ("hold", "2")):
        for service in (queue.service, owner):
            await service.act(action, [job], [], "TERM")
    queue.dispatcher._reload()
    for action, job in (("resume", "1"), ("release", "2")):
        assert "a manager has stopped" in (await owner.act(action, [job], [], "TERM"))[0]["error"]
        assert "error" not in (await queue.service.act(action, [job], [], "TERM"))[0]
    for action, job in (("suspend", "1"), ("resume", "1"), ("hold", "2"), ("release", "2")):
        assert "error" not in (await owner.act(action, [job], [], "TERM"))[0]


@pytest.mark.parametrize(("kind", "cause"), [("batch", "files"), ("plain", "folder"), ("plain", "unstarted")])
@with_queue
async def test_a_reason_that_can_name_a_path_is_only_for_the_owner_and_managers(queue, kind, cause):
    job = await queue.submit(kind=kind)
    queue.runner.end(queue.attempt(job), ExitResult(None, reason="can't open /secret", cause=cause))
    await queue.step()

    def all_that_is_shown(caller):
        jobs, accounting = (
            JobQueries(queue.dispatcher, Forecast(queue.dispatcher), caller),
            AccountingQueries(queue.dispatcher),
        )
        pages = JobPages(queue.dispatcher, jobs)
        return repr(
            [
                jobs.job(job),
                jobs.details(str(job)),
                jobs.explain(job),
                pages.job(job),
                TaskQueries(queue.dispatcher).tasks(caller, job, None, 0, 9),
                accounting.attempts(caller, 9),
            ]
        )

    assert "/secret" in all_that_is_shown(queue.service.caller)
    assert "/secret" not in all_that_is_shown(Caller(someone("user2"), ()))


@with_queue
async def test_an_exception_while_signalling_one_attempt_affects_no_other_job(queue):
    await queue.submit(2)
    with patch.object(queue.runner, "signal", side_effect=[KeyError, None]) as signal:
        results = await queue.service.act("cancel", ["1", "2"], [], "TERM")
    assert ([each["running"] for each in results], signal.call_count) == ([[1], [1]], 2)


@with_queue
async def test_a_failed_commit_refuses_its_commands_and_keeps_the_runners_reports(queue):
    await queue.submit(2, gpus=8)
    with patch.object(queue.dispatcher.store, "save_jobs", side_effect=StorageError("the disk is full")):
        queue.runner.end(queue.attempt(1))
        with pytest.raises(StorageError):
            await queue.submit()
        assert [queue.jobs.job(job)["reason"] for job in (1, 2)] == [None, "the disk is full"]
    assert await queue.states() == ["succeeded", "running"]
    assert await queue.submit() == 3


@with_queue
async def test_a_job_can_wait_for_the_success_of_one_that_ends_in_the_same_step(queue):
    parent = await queue.submit()
    queue.runner.end(queue.attempt(parent))
    await queue.submit(after_ok=[parent])
    assert await queue.states() == ["succeeded", "running"]


@with_queue
async def test_only_a_job_that_joins_a_waiting_class_needs_no_cycle(queue):
    large = {"gpus": 6, "runtime_s": 3600}
    _, second = await queue.submit(2, **large)
    start = queue.jobs.explain(second)["expected_start"]
    with patch.object(module, "schedule", wraps=module.schedule) as cycles:
        third = await queue.submit(**large)
        assert cycles.call_count == 0
    assert queue.jobs.explain(third)["expected_start"] == pytest.approx(start + 3600, abs=1)
    await queue.submit(**large, now=True)
    await queue.submit(gpus=2, runtime_s=60)
    # An end and a submission that fall into one step.
    queue.runner.end(queue.attempt(1))
    await queue.submit(**large)
    assert await queue.states() == ["succeeded", "running", "pending", "cancelled", "running", "pending"]


@with_queue
async def test_a_filtered_list_takes_one_query_however_many_jobs_it_passes_over(queue):
    await queue.submit(300, hold=True)
    history = queue.dispatcher.store.history
    with patch.object(history, "_execute", wraps=history._execute) as query:
        assert await queue.jobs.jobs(0, 1, True, "someone else", None) == []
        assert await queue.jobs.jobs(0, 1, False, None, "running") == []
    assert query.call_count == 2


@pytest.mark.sqlite_only
@with_queue
async def test_recent_accounting_does_not_read_old_history(queue):
    await queue.submit(name="old", tasks="1-640")
    while queue.runner.running:
        for attempt in list(queue.runner.running.values()):
            queue.runner.end(attempt)
        await queue.step()
    since = time.time()
    queue.runner.end(queue.attempt(await queue.submit(name="new")))
    await queue.step()
    accounting, steps = AccountingQueries(queue.dispatcher), []
    queue.dispatcher.store.history._execute.__self__._connection.set_progress_handler(
        lambda: steps.append(1), 1
    )
    assert [each["name"] for each in accounting.attempts(queue.service.caller, 1000, since=since)] == ["new"]
    assert len(steps) < 640
    assert [
        len(accounting.attempts(queue.service.caller, 1000, name=name)) for name in ("old", "new", "other")
    ] == [640, 1, 0]


def test_a_background_task_that_fails_is_logged(caplog):
    async def fail():
        raise KeyError("a bug")

    async def run():
        await asyncio.wait([start_background(fail())])

    with caplog.at_level(logging.ERROR):
        asyncio.run(run())
    assert "a background task failed" in caplog.text
    assert "KeyError: 'a bug'" in caplog.text
