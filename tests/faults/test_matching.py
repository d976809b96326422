"""What a GPU's fault means for the queue, on made-up nodes."""

import asyncio
import time
from dataclasses import replace

import pytest

from gpuyard.batch.views.usage import Period, UsageQueries
from gpuyard.scheduler.availability import GpuFault, Unavailability
from tests.batch.queue import Queue, with_queue
from tests.support.fake_runner import fake_runner, open_dispatcher, service_of, someone

XID = "it reported Xid 79: it has fallen off the bus"


async def break_gpus(queue, *cards, node="n0", is_fatal=True):
    nodes = queue.runner.node_source.by_name
    faults = (GpuFault(card, f"{XID}; reboot the host", is_fatal) for card in cards)
    withheld = Unavailability(node, "gpu_fault", "test", XID, cards)
    old = nodes[node]
    nodes[node] = replace(
        old, gpu_faults=(*old.gpu_faults, *faults), unavailable=(*old.unavailable, withheld)
    )
    queue.dispatcher.node_changed(nodes[node])
    # The first step signals, and the second stores the ends.
    await queue.step()
    await queue.step()


def cards_of(queue, job, task=None):
    return [gpu["id"] for gpu in queue.attempt(job, task).gpus]


def runs_of(queue, job):
    return queue.dispatcher.store.history.attempts_of(job, [1])


async def wait_for_faults(queue, seconds):
    queue.runner.capabilities = queue.runner.capabilities._replace(fault_wait_s=seconds)
    await queue.configure()


@with_queue
async def test_a_fault_ends_only_the_holders_and_charges_nobody(queue):
    again, once, other = [await queue.submit(gpus=2, rerun=rerun) for rerun in (True, False, False)]
    untouched, bad = queue.attempt(other), cards_of(queue, again)[1]
    lost = cards_of(queue, once)[0]
    await break_gpus(queue, bad, lost)
    assert await queue.states() == ["running", "failed", "running"]
    assert queue.attempt(other) is untouched
    assert {bad, lost}.isdisjoint(cards_of(queue, again))
    failed = queue.jobs.job(once)
    assert (failed["cause"], failed["reason"]) == ("hardware", f"hardware fault of GPU {lost} on n0: {XID}")
    assert [each["cause"] for each in runs_of(queue, again)] == ["hardware", None]
    assert f"it lost a run to a hardware fault of GPU {bad}" in queue.jobs.explain(again)["hardware"]
    assert queue.jobs.explain(other)["hardware"] is None
    now, totals = time.time(), queue.dispatcher.store.usage
    assert not any(map(any, queue.dispatcher.state.ledger.decayed(now).values()))
    for usage in (totals.since(0), totals.between(now - 60, now + 1)):
        assert {(each.gpu_s, each.slot_s) for each in usage} == {(0, 0)}
    assert UsageQueries(queue.dispatcher).rows(Period.of(1))[0]["tasks"] == 2


@with_queue
async def test_the_job_goes_before_older_jobs_higher_priorities_and_other_users(queue):
    older = await queue.submit(gpus=4, rerun=True, hold=True)
    struck, _ = await queue.submit(2, gpus=4, rerun=True)
    await queue.act("release", older)
    await queue.submit(gpus=1, priority=1000)
    mine, queue.service = queue.service, service_of(queue.dispatcher, someone("newcomer"))
    await queue.submit(gpus=1)
    queue.service = mine
    await break_gpus(queue, cards_of(queue, struck)[0])
    # Three cards are free, and are kept for it.
    assert queue.running() == [(3, 1)]
    assert queue.jobs.explain(struck)["ahead"] == 0
    await queue.end(3)
    assert queue.running() == [(struck, 1), (4, 1), (5, 1)]
    # It has had its turn.
    await queue.act("requeue", struck)
    await queue.step()
    assert queue.running() == [(older, 1), (4, 1), (5, 1)]


@with_queue
async def test_a_struck_task_goes_before_the_rest_of_its_array_within_its_limit(queue):
    job = await queue.submit(gpus=1, rerun=True, tasks="1-9", max_running=2, hold=True)
    await queue.act("release", f"{job}.8-9")
    await queue.act("release", job)
    await break_gpus(queue, *cards_of(queue, job, 9))
    assert queue.running() == [(job, 8), (job, 9)]
    assert queue.attempt(job, 9).number == 2


@with_queue
async def test_a_fault_uses_no_retry_and_no_dependant_hears_of_it(queue):
    job = await queue.submit(gpus=1, retries=1)
    await queue.submit(after_ok=[str(job)])
    await queue.submit(after_failure=[str(job)])
    await break_gpus(queue, *cards_of(queue, job))
    await queue.end(job, 1)
    assert await queue.states() == ["running", "pending", "pending"]
    await queue.end(job)
    assert await queue.states() == ["succeeded", "running", "cancelled"]


@pytest.mark.parametrize(("gpus", "cause"), [(1, None), (2, "hardware")])
@with_queue
async def test_a_link_that_is_down_ends_nothing_but_explains_a_failure(queue, gpus, cause):
    job = await queue.submit(gpus=gpus)
    await break_gpus(queue, cards_of(queue, job)[0], is_fatal=False)
    assert await queue.states() == ["running"]
    await queue.end(job, 1)
    assert queue.jobs.job(job)["cause"] == cause


@with_queue
async def test_a_task_that_succeeds_before_the_signal_keeps_its_success(queue):
    job = await queue.submit(gpus=1, rerun=True)
    queue.runner.signal = lambda attempt, name: None
    await break_gpus(queue, *cards_of(queue, job))
    assert queue.jobs.job(job)["status"] == "running"
    await queue.end(job)
    assert await queue.states() == ["succeeded"]


@with_queue
async def test_a_job_that_is_cancelled_while_it_is_being_ended_stays_cancelled(queue):
    job = await queue.submit(gpus=1, rerun=True)
    queue.runner.signal = lambda attempt, name: None
    await break_gpus(queue, *cards_of(queue, job))
    await queue.act("cancel", job)
    await queue.end(job, 143, cancelled=True)
    assert await queue.states() == ["cancelled"]


@with_queue
async def test_a_failure_is_matched_with_a_later_fault_and_the_card_gets_nothing_meanwhile(queue):
    await wait_for_faults(queue, 600)
    job = await queue.submit(gpus=8)
    await queue.submit(gpus=8)
    await queue.submit(after=[str(job)])
    await queue.end(job, 1)
    assert await queue.states() == ["running", "pending", "pending"]
    await break_gpus(queue, "3")
    assert await queue.states() == ["failed", "pending", "running"]
    assert [queue.jobs.job(job)[key] for key in ("cause", "exit_status")] == ["hardware", 1]


@pytest.mark.parametrize(
    ("gpus", "result"), [(1, {}), (0, {"status": 1}), (1, {"status": 127}), (1, {"cause": "memory"})]
)
@with_queue
async def test_no_other_end_waits_for_a_fault(queue, gpus, result):
    await wait_for_faults(queue, 600)
    job = await queue.submit(gpus=gpus)
    await queue.end(job, **result)
    assert queue.jobs.job(job)["ended_at"]


@with_queue
async def test_a_job_that_asks_to_run_again_does_so_at_once_and_also_after_a_fault(queue):
    await wait_for_faults(queue, 600)
    job = await queue.submit(gpus=1, kind="batch")
    await queue.end(job, 99)
    queue.runner.signal = lambda attempt, name: None
    await break_gpus(queue, *cards_of(queue, job))
    await queue.end(job, 99)
    assert [each["cause"] for each in runs_of(queue, job)] == ["rerun", "hardware", None]


@with_queue
async def test_tasks_that_fail_by_themselves_do_not_hold_up_the_next(queue):
    await wait_for_faults(queue, 0.01)
    job = await queue.submit(gpus=1, rerun=True)
    await queue.end(job, 3)
    own = await queue.jobs.wait(job, 60)
    assert (own["state"], own["cause"], own["exit_status"]) == ("failed", None, 3)
    await wait_for_faults(queue, 600)
    array = await queue.submit(gpus=1, rerun=True, tasks="1-3", max_running=1)
    card = cards_of(queue, array)[0]
    await queue.end(array, 3)
    await queue.end(array, 3)
    assert queue.running() == [(array, 3)]
    await queue.act("cancel", f"{array}.2")
    await queue.service.modify(array, "renamed", {}, {})
    await queue.end(array)
    await break_gpus(queue, card)
    assert queue.running() == [(array, 1)]


@with_queue
async def test_a_job_that_breaks_card_after_card_is_stopped(queue):
    job = await queue.submit(gpus=1, rerun=True)
    for _ in range(3):
        await break_gpus(queue, *cards_of(queue, job))
    view = queue.jobs.job(job)
    assert (view["state"], view["attempt"]) == ("failed", 3)
    assert "failed under it one after another" in view["reason"]


@with_queue
async def test_so_is_an_array_whose_tasks_each_run_once(queue):
    job = await queue.submit(gpus=1, tasks="1-9", max_running=1)
    for _ in range(3):
        await break_gpus(queue, *cards_of(queue, job))
    view = queue.jobs.job(job)
    assert (queue.running(), view["tasks"]["failed"], view["tasks"]["error"]) == ([], 3, 6)
    assert "one after another" in view["reason"]
    await queue.act("clear", job)
    await break_gpus(queue, *cards_of(queue, job))
    assert queue.running() == [(job, 5)]


@with_queue
async def test_one_fault_under_many_tasks_counts_once(queue):
    job = await queue.submit(gpus=1, rerun=True, tasks="1-4")
    await break_gpus(queue, *(cards_of(queue, job, task)[0] for task in (1, 2, 3, 4)))
    assert len(queue.running()) == 4


@with_queue
async def test_a_long_job_may_meet_any_number_of_faults(queue):
    job = await queue.submit(gpus=2, rerun=True)
    for _ in range(5):
        attempt = queue.attempt(job)
        attempt.allocation = attempt.allocation._replace(start=time.time() - 251 * 3600)
        await break_gpus(queue, cards_of(queue, job)[0])
    assert queue.attempt(job).number == 6
    assert "it lost 5 runs" in queue.jobs.explain(job)["hardware"]


@pytest.mark.parametrize(("rerun", "state"), [(True, "pending"), (False, "failed")])
@with_queue
async def test_the_server_can_end_an_attempt_for_a_reason_of_its_own(queue, rerun, state):
    job = await queue.submit(gpus=1, rerun=rerun, retries=2)
    await queue.dispatcher.interrupt(queue.attempt(job), "idle", "it was idle", requeue=True, pause_s=600)
    assert await queue.states() == [state]
    assert queue.jobs.job(job)["reason"].endswith("it was idle")
    assert runs_of(queue, job)[0]["cause"] == "idle"


def test_a_gang_and_an_open_outcome_are_saved_across_restarts(tmp_path):
    runner = fake_runner(3)
    runner.capabilities = runner.capabilities._replace(fault_wait_s=600)

    async def run():
        async with open_dispatcher(tmp_path / "jobs.db", runner) as dispatcher:
            queue = Queue(dispatcher)
            gang = await queue.submit(gpus=8, nodes=2, rerun=True)
            failed = await queue.submit(gpus=8, rerun=True)
            first, second = (grant.node for grant in queue.attempt(gang).host_grants)
            third = queue.attempt(failed).host_grants[0].node
            await queue.end(failed, 1)
            deliver, runner.signal = runner.signal, lambda attempt, name: None
            await break_gpus(queue, "7", node=second)
        runner.signal = deliver
        async with open_dispatcher(tmp_path / "jobs.db", runner) as dispatcher:
            assert await Queue(dispatcher).states() == ["pending", "running"]
        async with open_dispatcher(tmp_path / "jobs.db", runner) as dispatcher:
            queue = Queue(dispatcher)
            await break_gpus(queue, "0", node=third)
            assert [job.displaced.spans for job in dispatcher.state.jobs.values()] == [((0, 1),)] * 2
            assert [grant.node for grant in queue.attempt(failed).host_grants] == [first]
            assert f"GPU 7 on {second}" in queue.jobs.explain(gang)["hardware"]

    asyncio.run(run())
