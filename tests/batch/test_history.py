"""Records, usage totals and retention, on both stores."""

import random
import time
from collections import Counter
from unittest.mock import patch

import pytest

from gpuyard.batch import dispatcher as dispatcher_module
from gpuyard.batch.admission.request import JobOptions
from gpuyard.batch.housekeeping import tidy
from gpuyard.batch.service import Submission
from gpuyard.batch.storage import retention
from gpuyard.batch.views.accounting import AccountingQueries
from gpuyard.common.errors import NotFoundError
from gpuyard.jobs.home import Home
from gpuyard.jobs.spool import Spool
from gpuyard.jobs.types import AttemptId, ExitResult
from gpuyard.scheduler.policy import DAY_S, HOUR_S
from tests.batch.queue import with_queue
from tests.support.fake_runner import LAUNCH

pytestmark = pytest.mark.both_stores


async def run(queue, start, end, launch=LAUNCH, name="job", **options):
    """A job whose tasks all ran between these times."""
    with patch.object(dispatcher_module, "time") as clock:
        clock.time.return_value = start
        (job,), _ = await queue.service.submit([Submission(name, JobOptions(**options), launch)])
        await queue.step()
        for attempt in [each for each in queue.runner.running.values() if each.job.id == job]:
            del queue.runner.running[attempt.id]
            queue.dispatcher.attempt_exited(attempt, ExitResult(0), end)
        await queue.step()
    return job


def totals(queue, since, until):
    parts = queue.dispatcher.store.usage.between(since, until)
    return sum(each.tasks for each in parts), pytest.approx(sum(each.gpu_s for each in parts), abs=0.01)


def count(queue, table):
    return queue.dispatcher.store.database.execute(f"SELECT count(*) FROM {table}")[0][0]


@pytest.fixture
def home(tmp_path):
    (home := Home(tmp_path / "home")).spool.mkdir(parents=True)
    return home


@with_queue
async def test_usage_is_exact_for_any_period_and_for_whole_hours_outlasts_the_records(queue, home):
    draw, now, runs = random.Random(1), time.time(), []
    first = (now - 40 * DAY_S) // DAY_S * DAY_S
    for _ in range(25):
        start, tasks = first + draw.uniform(0, 3 * DAY_S), draw.choice([1, 3])
        end = start + draw.choice([5, 2000, 3590, 9000, 2 * DAY_S])
        await run(queue, start, end, gpus=2, tasks=f"1-{tasks}")
        runs += [(start, end)] * tasks

    def check(step_s):
        for _ in range(40):
            since = first + draw.uniform(-1, 5) * DAY_S // step_s * step_s
            until = since + (draw.choice([600, 5000, DAY_S, 9 * DAY_S]) // step_s + 1) * step_s
            ended = sum(since <= end < until for _, end in runs)
            used = sum(2 * max(0, min(end, until) - max(start, since)) for start, end in runs)
            assert totals(queue, since, until) == (ended, used)

    check(1)
    await tidy(queue.dispatcher, home, now)
    assert count(queue, "job") == 25
    # An end that is reported after its day has been summed.
    await run(queue, first + DAY_S, first + DAY_S + 9000, gpus=2)
    runs.append((first + DAY_S, first + DAY_S + 9000))
    check(1)
    with patch.object(retention, "_TASKS_AT_A_TIME", 2):
        for days in (38, 30):
            await queue.configure(keep_records_days=days)
            await tidy(queue.dispatcher, home, now)
            check(HOUR_S)
    assert [count(queue, table) for table in ("job", "task", "attempt", "launch", "shared_text")] == [0] * 5
    budget = sum(sum(days.values()) for days in queue.dispatcher._read_ledger().gpu_s_by_day.values())
    assert budget == pytest.approx(sum(2 * (end - start) for start, end in runs))
    assert await queue.submit() == 27


@with_queue
async def test_retention_spares_what_is_recent_unfinished_or_unfetched(queue, home):
    now, launch = time.time(), LAUNCH | {"script": "shared"}
    old, unfetched = [await run(queue, now - 11 * DAY_S, now - 10 * DAY_S, launch) for _ in range(2)]
    recent = await run(queue, now - 11 * DAY_S, now - DAY_S, launch)
    waiting = await run(queue, now - 11 * DAY_S, None, hold=True)
    for job in (old, unfetched):
        Spool(home.spool, job, 1).append("stdout", b"output")
    (Spool(home.spool, unfetched, 1).path / "delivery.json").write_text('{"version": 1, "archives": ["a"]}')
    await queue.configure(keep_records_days=7)
    await tidy(queue.dispatcher, home, now)
    assert [job["id"] for job in await queue.jobs.jobs(0, None, True, None, None)] == [
        unfetched,
        recent,
        waiting,
    ]
    assert [path.name for path in home.spool.iterdir()] == [f"{unfetched}.1.1"]
    assert queue.dispatcher.store.launch(recent).script == "shared"
    with pytest.raises(NotFoundError, match=f"no job {old}"):
        queue.dispatcher.job(old)


@with_queue
async def test_an_environment_is_stored_once_and_goes_with_its_last_job(queue):
    def copies():
        texts = queue.dispatcher.store.database.execute("SELECT text FROM shared_text")
        return Counter(word for (text,) in texts for word in ("hunter2", "other") if word in text)

    launches = [LAUNCH | {"environment": {"A": word}} for word in ("hunter2", "other", "hunter2")]
    jobs, _ = await queue.service.submit([Submission("a", JobOptions(hold=True), each) for each in launches])
    assert [queue.dispatcher.store.launch(job).environment for job in jobs] == [
        each["environment"] for each in launches
    ]
    await queue.service.modify(jobs[2], "renamed", {}, {})
    assert copies() == {"hunter2": 1, "other": 1}
    await queue.act("cancel", *jobs[:2])
    assert (copies(), queue.dispatcher.store.launch(jobs[2]).environment) == (
        {"hunter2": 1},
        {"A": "hunter2"},
    )
    await queue.act("cancel", jobs[2])
    assert not copies()


@pytest.mark.parametrize("jobs", [[], [2], [2, 3], [1, 2, 3, 4, 5], [1, 3], [3, 2], [4, 5, 6]], ids=str)
@with_queue
async def test_any_list_of_ids_finds_just_those_jobs(queue, jobs):
    for end in (100, 200, 300, 400, 500):
        await run(queue, 50, end)
    found = queue.dispatcher.store.history.owners_of_ended(jobs, 450)
    assert [job for job, _ in found] == sorted(job for job in jobs if job < 5)


@with_queue
async def test_accounting_pages_lose_and_repeat_nothing(queue):
    now = time.time()
    for name in ("a", "b", "a", "it's ?"):
        await run(queue, now - 2, now - 1, name=name, tasks="1-3")
    for filters, jobs in (
        ({}, [1, 2, 3, 4]),
        ({"name": "a"}, [1, 3]),
        ({"job": 2}, [2]),
        ({"name": "it's ?"}, [4]),
        ({"name": "\0"}, []),
        ({"owner": queue.service.caller.name, "since": now - 5}, [1, 2, 3, 4]),
    ):
        found, after = [], None
        while page := AccountingQueries(queue.dispatcher).attempts(
            queue.service.caller, 2, after=after, **filters
        ):
            found += [(each["job"], each["task"]) for each in page]
            after = AttemptId(*found[-1], page[-1]["attempt"])
        assert found == [(job, task) for job in jobs for task in (1, 2, 3)]
    history = queue.dispatcher.store.history
    assert (
        history.ended_jobs(now - 5, [], ["a", "b"], 1, 5),
        history.ended_jobs(0, ["nobody"], [], 0, 5),
    ) == ([2, 3], [])
