"""One action on many jobs."""

import pytest

from tests.batch.queue import with_queue


@with_queue
async def test_a_task_that_is_named_twice_is_cancelled_and_reported_once(queue):
    job = await queue.submit(tasks="1-10", hold=True)
    results = await queue.act("cancel", f"{job}.1-5", f"{job}.3-8", f"{job}.4")
    assert [each["waiting"] for each in results] == ["1-5:1", "6-8:1", ""]
    tasks = queue.jobs.job(job)["tasks"]
    assert (tasks["cancelled"], tasks["pending"]) == (8, 2)


@pytest.mark.parametrize("last", [12, 40], ids=["running", "running and waiting"])
@with_queue
async def test_scattered_tasks_are_cancelled_whether_they_run_or_wait(queue, last):
    job, named = await queue.submit(tasks="2-40:2", gpus=1), range(last, 0, -4)
    results = await queue.act("cancel", *(f"{job}.{task}" for task in named), f"{job}.2")
    expected = [([task], "") if task <= 16 else ([], str(task)) for task in (*named, 2)]
    assert [(each["running"], each["waiting"]) for each in results] == expected
    await queue.step()
    left = [task for task in range(4, 41, 2) if task not in named]
    assert queue.running() == [(job, task) for task in left[:8]]
    assert queue.jobs.job(job)["tasks"]["cancelled"] == 20 - len(left)


@with_queue
async def test_jobs_that_depend_on_each_other_are_cancelled_together_and_none_starts(queue):
    first = await queue.submit(hold=True)
    others = [await queue.submit(**{kind: [first]}) for kind in ("after_ok", "after", "after_failure")]
    results = await queue.act("cancel", "*")
    assert [(each["job"], each["waiting"]) for each in results] == [(job, "1") for job in (first, *others)]
    assert await queue.states() == ["cancelled"] * 4
    assert queue.running() == []


@pytest.mark.both_stores
@pytest.mark.parametrize("named", [[3], [2, 3, 4], [2, 4], [4, 3, 2], [2, 5, 4], [1, 2, 3, 4, 5]])
@with_queue
async def test_exactly_the_named_jobs_are_stored_as_cancelled(queue, named):
    jobs = await queue.submit(5, hold=True)
    await queue.act("cancel", *named)
    queue.dispatcher._reload()
    assert await queue.states() == ["cancelled" if job in named else "pending" for job in jobs]
