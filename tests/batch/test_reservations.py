"""`gpuyard reserve`, `reservations` and `unreserve`."""

import json
import os
import time

import pytest
import typer

from gpuyard.batch.caller import Caller
from gpuyard.batch.window_service import WindowService
from gpuyard.cli.reservations import parse_start
from gpuyard.common.errors import ForbiddenError, NotFoundError, RefusedError
from tests.batch.queue import with_queue
from tests.support.fake_runner import someone
from tests.support.yard import assert_refused

NODE = os.uname().nodename


def test_long_jobs_wait_for_a_reservation_through_a_restart_and_short_ones_run(yard, tmp_path):
    running = yard.submit("running", gpus=1)
    yard.wait_for("running", "running")
    start = time.strftime("%Y-%m-%dT%H:%M", time.localtime(time.time() + 7200))
    made = yard("reserve", "--nodes", NODE, "--start", start, "--for", "2h", "--reason", "new fan")
    assert made.stdout.startswith(
        f"Reservation 1 keeps {NODE} for maintenance from {start.replace('T', ' ')}"
    )
    assert f"are left alone: {running['id']}" in made.stderr
    yard.kill_server()

    long = yard.submit("long", "true", runtime_s=8000)
    yard.submit("short", "true", runtime_s=600)
    yard.wait_for("short", "succeeded")
    assert "would run into reservation 1 for new fan" in yard("why", long["id"]).stdout
    (listed,) = json.loads(yard("reservations", "--json").stdout)["reservations"]
    assert (listed["nodes"], listed["end"] - listed["start"]) == ([NODE], 7200)
    yard("slurm-commands", tmp_path / "bin")
    shown = yard.out(f"{tmp_path}/bin/scontrol show reservation && {tmp_path}/bin/sinfo -T").splitlines()
    assert shown[0].startswith(f"ReservationName=1 StartTime={start}:00 ")
    assert shown[-1].split()[:3] == ["1", "INACTIVE", f"{start}:00"]

    assert yard("unreserve", 1).stdout == "Reservation 1 has ended.\n"
    yard.wait_for("long", "succeeded")
    assert_refused(yard("unreserve", 1), "no reservation 1")
    yard.release("running")


def service(queue):
    return WindowService(queue.dispatcher, queue.service.caller)


@with_queue
async def test_a_waiting_job_starts_by_itself_when_the_reservation_ends(queue):
    made = await service(queue).reserve(["*"], None, 0.3, [], [], "")
    job = await queue.submit()
    while not queue.running():
        await queue.dispatcher.feed.next_change().wait()
    assert queue.attempt(job).allocation.start >= made["end"]


@with_queue
async def test_what_could_not_have_its_effect_is_refused(queue):
    reserve, later, me = service(queue).reserve, time.time() + 1000, queue.service.caller.name
    job = await queue.submit(runtime_s=100)
    first = await reserve(["*"], later, 60, [me], [], "")
    assert await reserve(["*"], later, 60, [me], [], "") == first
    with pytest.raises(RefusedError, match="is in reservation 1"):
        await reserve(["*"], later + 59, 60, [me], [], "")
    with pytest.raises(RefusedError, match="no user nobody-at-all"):
        await reserve(["*"], later, 60, ["nobody-at-all"], [], "")
    with pytest.raises(NotFoundError, match="no project"):
        await reserve(["*"], later, 60, [], ["course"], "")
    with pytest.raises(NotFoundError, match="no node other"):
        await reserve(["other"], later, 60, [], [], "")
    with pytest.raises(RefusedError, match="has passed"):
        await reserve(["*"], 1000, 60, [], [], "")
    with pytest.raises(ForbiddenError):
        await WindowService(queue.dispatcher, Caller(someone("bob"), [])).end(1)

    await queue.service.modify(job, None, {"runtime_s": 1500}, {})
    await queue.service.modify(job, None, {"runtime_s": 100}, {})
    assert (await reserve(["*"], later, 60, [], [], ""))["overrunning_jobs"] == []
    with pytest.raises(RefusedError, match="would run into reservation 2"):
        await queue.service.modify(job, None, {"runtime_s": 1500}, {})


def test_a_start_is_local_time_and_never_a_guess(monkeypatch):
    with monkeypatch.context() as patch:
        patch.setenv("TZ", "CET-1CEST,M3.5.0,M10.5.0/3")
        time.tzset()
        try:
            winter, same = parse_start("2027-01-05T08:00"), parse_start(" 2027-01-05 07:00z")
            for text in ("2027-03-28T02:30", "2027-10-31T02:30", "2027-02-30T08:00", "05/01/2027"):
                with pytest.raises(typer.BadParameter):
                    parse_start(text)
        finally:
            patch.undo()
            time.tzset()
    assert winter == same == 1799132400
