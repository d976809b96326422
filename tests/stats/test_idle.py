"""The idle policy."""

import pytest

from gpuyard.batch.config.server import load_config
from gpuyard.common.errors import GpuyardError
from tests.batch.queue import with_queue
from tests.stats.queue import Sampled, every

IDLE, BUSY, UNREAD = (0,), (30,), ()
POLICY = {"idle_warn": 100, "idle_stop": 200}


async def with_policy(queue, policy=POLICY, **settings):
    await queue.configure(queues={"all.q": policy}, **settings)
    return Sampled(queue)


async def reclaim(sampled):
    sampled.service._idle._throttle._due_at = 0
    sampled.service._idle.reclaim()
    await sampled.queue.step()
    return await sampled.queue.states()


def feed_in_turn(sampled, job, times, *gpus):
    """The policy sees each sample as if it were the latest."""
    attempt = sampled.queue.attempt(job)
    for at in times:
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr("time.time", lambda at=at: attempt.allocation.start + at)
            sampled.feed(job, [at], *gpus)


@with_queue
async def test_the_owner_is_warned_and_the_job_ends_only_once_another_needs_its_gpus(queue):
    sampled = await with_policy(queue)
    job = await sampled.start(200, gpus=2)
    feed_in_turn(sampled, job, every(10, 90), IDLE, IDLE)
    assert queue.jobs.job(job)["reason"] is None
    feed_in_turn(sampled, job, every(100, 200), IDLE, IDLE)
    assert queue.jobs.job(job)["reason"].startswith("its GPUs have been idle for 0:03:20; from 0:03:20 on")
    # One job needs none of its GPUs, one is held, and one could not start even with them.
    for options in ({"gpus": 4}, {"gpus": 4, "hold": True}, {"gpus": 6}):
        await queue.submit(**options)
    assert await reclaim(sampled) == ["running", "running", "pending", "pending"]
    await queue.act("cancel", 4)
    await queue.act("release", 3)
    assert await reclaim(sampled) == ["failed", "running", "running", "cancelled"]
    ended = queue.jobs.job(job)
    assert (ended["cause"], ended["reason"]) == (
        "idle",
        "its GPUs were idle for 0:03:20, and another job needed them",
    )


@pytest.mark.parametrize(
    "phases",
    [
        [(every(10, 400), IDLE, BUSY)],
        [(every(10, 400), IDLE, UNREAD)],
        [(every(10, 400), UNREAD, UNREAD)],
        [(every(10, 300), IDLE, IDLE), ([310], BUSY, IDLE), (every(320, 400), IDLE, IDLE)],
        [(every(10, 300), IDLE, IDLE), ([310], UNREAD, IDLE), (every(320, 400), IDLE, IDLE)],
        # No samples came in between, or have come lately.
        [(every(10, 190), IDLE, IDLE), (every(350, 400), IDLE, IDLE)],
        [(every(10, 250), IDLE, IDLE)],
    ],
)
@with_queue
async def test_any_use_or_missing_reading_starts_the_time_anew(queue, phases):
    sampled = await with_policy(queue)
    job = await sampled.start(400, gpus=2)
    await queue.submit(gpus=8)
    for phase in phases:
        feed_in_turn(sampled, job, *phase)
    assert await reclaim(sampled) == ["running", "pending"]
    assert queue.jobs.job(job)["reason"] is None


@with_queue
async def test_it_is_off_by_default_and_turning_it_on_still_warns_first(queue):
    sampled = Sampled(queue)
    job = await sampled.start(1000, gpus=1)
    await queue.submit(gpus=8)
    feed_in_turn(sampled, job, every(10, 990), IDLE)
    assert (await reclaim(sampled), queue.jobs.job(job)["reason"]) == (["running", "pending"], None)
    await with_policy(queue)
    sampled.feed(job, [1000], IDLE)
    assert await reclaim(sampled) == ["running", "pending"]
    assert "idle for 0:16:40" in queue.jobs.job(job)["reason"]


@with_queue
async def test_only_as_many_are_requeued_as_are_needed_and_the_waiting_job_gets_the_gpus(queue):
    sampled = await with_policy(queue, {**POLICY, "idle_action": "requeue", "rerun": True})
    for _ in range(4):
        feed_in_turn(sampled, await sampled.start(200, gpus=2, rerun=True), every(10, 200), IDLE, IDLE)
    await queue.submit(gpus=3)
    states = await reclaim(sampled)
    assert (sorted(states[:4]), states[4]) == (["pending", "pending", "running", "running"], "running")


@with_queue
async def test_an_array_does_not_displace_itself(queue):
    sampled = await with_policy(queue)
    job = await sampled.start(200, gpus=8, tasks="1-2")
    feed_in_turn(sampled, job, every(10, 200), *[IDLE] * 8)
    await reclaim(sampled)
    assert queue.running() == [(job, 1)]
    await queue.submit(gpus=1, priority=1)
    await reclaim(sampled)
    assert (job, 1) not in queue.running()


@pytest.mark.parametrize(
    ("lines", "words"),
    [
        ("idle_stop = 60", "idle_stop needs a shorter idle_warn"),
        ("idle_stop = 60\nidle_warn = 60", "idle_stop needs a shorter idle_warn"),
        ('idle_warn = "soon"', '"idle_warn" is not a time value'),
    ],
)
def test_a_wrong_policy_is_refused(tmp_path, lines, words):
    (tmp_path / "config.toml").write_text(f'[queues."all.q"]\n{lines}')
    with pytest.raises(GpuyardError, match=words):
        load_config(tmp_path / "config.toml")
