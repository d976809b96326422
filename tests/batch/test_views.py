"""What the commands and the dashboard are told of usage, states, tasks, the waiting order and drains."""

import asyncio
import logging
import time
from unittest.mock import patch

import pytest

from gpuyard.batch.caller import Caller, LoggedReads
from gpuyard.batch.config.server import Config
from gpuyard.batch.node_service import NodeService
from gpuyard.batch.views.node_pages import NodePages
from gpuyard.batch.views.nodes import NodeQueries
from gpuyard.batch.views.tasks import TaskQueries
from gpuyard.batch.views.usage import Period, UsageQueries
from gpuyard.cli.job_tables import print_jobs
from gpuyard.common.errors import ForbiddenError, NotFoundError, RefusedError
from gpuyard.jobs.types import ExitResult
from gpuyard.scheduler.policy import DAY_S, HOUR_S
from tests.batch.queue import Queue, with_queue
from tests.support.fake_runner import fake_runner, open_dispatcher, someone


def run_on(path, test, nodes=1, config=None):
    async def run():
        async with open_dispatcher(path / "jobs.db", fake_runner(nodes), config) as dispatcher:
            await test(Queue(dispatcher))

    asyncio.run(run())


@with_queue
async def test_a_period_counts_only_the_part_of_an_attempt_inside_it(queue):
    start = (time.time() // HOUR_S + 1.25) * HOUR_S
    usage, end = UsageQueries(queue.dispatcher), start + 5 * DAY_S

    def hours(*period):
        return pytest.approx(sum(row["gpu_hours"] for row in usage.rows(Period.of(*period))))

    with patch("time.time", return_value=start):
        job = await queue.submit(gpus=4)
    with patch("time.time", return_value=end):
        assert (hours(1), hours(30)) == (96, 480)
        queue.runner.end(queue.attempt(job))
        await queue.step()
    with patch("time.time", return_value=end + DAY_S / 2):
        assert (hours(1), hours(30), hours(0.25)) == (48, 480, 0)
        # The edges fall before, within and after the attempt, and within the hour of its end.
        edges = [start - DAY_S, start + 600, start + DAY_S, end - 600, end - 60, end + 60, end + 2 * HOUR_S]
        for at, since in enumerate(edges):
            for until in edges[at + 1 :]:
                assert hours(0, since, until) == 4 * max(0, min(end, until) - max(start, since)) / HOUR_S
                tasks = sum(row["tasks"] for row in usage.rows(Period.of(0, since, until)))
                assert tasks == (since <= end < until)
    with pytest.raises(RefusedError, match="ends before it begins"):
        Period.of(0, end, start)


def test_what_is_left_of_a_quota(tmp_path):
    async def test(queue):
        await queue.submit(gpus=2, runtime_s=3 * HOUR_S)
        quotas = UsageQueries(queue.dispatcher).report(Period.of(1), queue.service.caller)["quotas"]
        assert [(each["title"], each["left"]) for each in quotas] == [
            ("GPUs", 3),
            ("GPU-hours in 30 days", 94),
        ]

    run_on(tmp_path, test, config=Config(quotas=[{"gpus": 5, "gpu_hours": 100}]))


@with_queue
async def test_the_status_tells_apart_what_qstat_does(queue):
    jobs = [await queue.submit(hold=True), *await queue.submit(3)]
    await queue.service.act("suspend", [str(jobs[1])], [], "TERM")
    with patch.object(queue.runner, "signal"):
        await queue.service.cancel(jobs[2], "TERM")
    codes = [row[6] for row in queue.jobs.tasks(lambda _: True, False)["rows"]]
    assert [
        (each["status"], each["state"], code)
        for each, code in zip(map(queue.jobs.job, jobs), codes, strict=True)
    ] == [
        ("held", "pending", "hqw"),
        ("suspended", "running", "s"),
        ("cancelling", "running", "dr"),
        ("running", "running", "r"),
    ]


def test_jobs_and_why_give_the_cause_the_hosts_and_no_time_for_what_never_ran(tmp_path, capsys):
    async def test(queue):
        wide = await queue.submit(gpus=1, pe="pair", slots=2)
        child, lost = await queue.submit(after_ok=[str(wide)]), await queue.submit(gpus=1)
        queue.runner.end(queue.attempt(wide), ExitResult(137, 9, reason="it ran too long", cause="runtime"))
        queue.runner.end(queue.attempt(lost), ExitResult(None, reason="no folder", cause="folder"))
        await queue.step()
        assert [queue.jobs.explain(each)["outcome"] for each in (wide, child)] == [
            "it failed: it ran too long",
            f"it was cancelled before it ran: job {wide}, which it waited for, did not succeed",
        ]
        print_jobs([queue.jobs.job(each) for each in (wide, child, lost)])

    run_on(tmp_path, test, nodes=2, config=Config(parallel_environments={"pair": {"allocation": 1}}))
    header, *rows = capsys.readouterr().out.splitlines()
    held = [row[header.index("HOSTS") : header.index("EXIT")].split() for row in rows]
    assert "1 GPU on each of 2 hosts" in rows[0]
    assert (held[0][0], held[1:]) == ("n0,n1", [["-", "-", "-"]] * 2)


@with_queue
async def test_each_task_has_its_status_and_its_attempts(queue):
    job = await queue.submit(gpus=4, tasks="2-12:2", rerun=True)
    for task, result in [(2, ExitResult(None, cause="lost")), (2, ExitResult(3)), (4, ExitResult(0))]:
        queue.runner.end(queue.dispatcher.job(job).running[task], result)
        await queue.step()
    await queue.service.act("cancel", [f"{job}.12"], [], "TERM")

    def tasks(*page):
        return TaskQueries(queue.dispatcher).tasks(queue.service.caller, job, *page)

    assert {status: each["tasks"] for status, each in tasks(None, 0, 1)["summary"].items()} == {
        "failed": "2",
        "succeeded": "4",
        "running": "6,8",
        "pending": "10",
        "cancelled": "12",
    }
    (failed,) = tasks("failed", 0, 9)["tasks"]
    assert [(each["attempt"], each["exit_status"]) for each in failed["attempts"]] == [(1, None), (2, 3)]
    page = tasks(None, 4, 2)
    assert ([each["task"] for each in page["tasks"]], page["next"]) == ([6, 8], 8)


@pytest.mark.parametrize("runtime_s", [None, 60])
@with_queue
async def test_the_waiting_list_is_in_the_order_of_the_starts(queue, runtime_s):
    running = await queue.submit(gpus=8, runtime_s=runtime_s)
    held = await queue.submit(gpus=8, hold=True)
    for options in ({}, {"slots": 2}, {}, {"priority": 5}):
        await queue.submit(gpus=8, runtime_s=runtime_s, **options)
    *listed, last = [each["id"] for each in await queue.jobs.waiting(None)]
    why = queue.jobs.explain(listed[2])
    assert (last, why["ahead"], [each["id"] for each in why["jobs_ahead"]]) == (held, 2, listed[:2])
    started = [running]
    for _ in listed:
        queue.runner.end(queue.attempt(started[-1]))
        await queue.step()
        started += [each.job.id for each in queue.runner.running.values()]
    assert started[1:] == listed == [6, 3, 4, 5]


def test_a_drained_gpu_gets_no_job_even_after_a_restart(tmp_path):
    async def drain(queue):
        with pytest.raises(ForbiddenError):
            await NodeService(queue.dispatcher, Caller(someone("user1"), ())).set_node_state(
                ["n0"], False, "x", "3"
            )
        service = NodeService(queue.dispatcher, queue.service.caller)
        with pytest.raises(NotFoundError, match="has no GPU 9; it has 0, 1"):
            await service.set_node_state(["n0"], False, "fan", "9")
        await service.set_node_state(["n0"], False, "fan", "3")

    async def resume(queue):
        nodes, me = NodeQueries(queue.dispatcher), queue.service.caller
        *_, last = await queue.submit(8, gpus=1)
        assert sorted(each.gpus[0]["id"] for each in queue.runner.running.values()) == list("0124567")
        assert f"GPU 3 was drained by {me.name}: fan" in queue.jobs.job(last)["reason"]
        assert NodePages(queue.dispatcher, nodes).node("n0", queue.jobs)["gpus"][3]["state"] == "closed"
        await NodeService(queue.dispatcher, me).set_node_state(["n0"], True, "", "3")
        assert queue.attempt(last).gpus == [{"id": "3", "node": "n0"}]
        history = [(each["action"], each["gpu"], each["user"]) for each in nodes.history("n0")]
        assert history == [("drain", "3", me.name), ("resume", "3", me.name)]

    run_on(tmp_path, drain)
    run_on(tmp_path, resume)


@with_queue
async def test_a_gpu_that_a_device_plugin_picks_cannot_be_drained(queue):
    details = {"gpus": [{"id": "0", "kubelet_picks": True}]}
    with (
        patch.object(queue.runner.node_source, "describe", return_value=details),
        pytest.raises(RefusedError, match="drain the whole node"),
    ):
        await NodeService(queue.dispatcher, queue.service.caller).set_node_state(["n0"], False, "fan", "0")


def test_a_managers_repeated_read_is_logged_once_and_every_action_is(tmp_path, caplog):
    async def test(queue):
        job, reads = queue.dispatcher.job(await queue.submit()), LoggedReads()
        with caplog.at_level(logging.INFO, "gpuyard.batch.caller"):
            for operation in ["read the output of", "hold"] * 3:
                Caller(someone("user1"), ["user1"], reads).authorize(job, operation)

    run_on(tmp_path, test)
    assert [each.split()[2] for each in caplog.messages] == ["read", "hold", "hold", "hold"]
