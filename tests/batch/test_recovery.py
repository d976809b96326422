"""Nothing acknowledged is lost, and nothing runs twice."""

import os
import shutil
import signal
import sqlite3
import subprocess
import tomllib
from contextlib import closing
from pathlib import Path

import pytest

from gpuyard.batch.admission.request import JobOptions
from gpuyard.batch.state.attempt import Attempt
from gpuyard.batch.state.events import AdmittedJob, AttemptStarted, JobsSubmitted
from gpuyard.batch.state.job import JobSpec
from gpuyard.batch.state.transitions import JobState
from gpuyard.batch.storage.jobs import Store
from gpuyard.common.errors import GpuyardError
from gpuyard.jobs.spool import Spool
from gpuyard.jobs.types import ResourceRequest, RunSettings, TaskId
from gpuyard.scheduler.cluster import Account, Allocation, SchedulingClass
from gpuyard.scheduler.nodes import Grant
from gpuyard.scheduler.policy import Ledger
from tests.support.requirements import require_root
from tests.support.waiting import is_running, until
from tests.support.yard import GPUYARD, HOLD, assert_refused

FORMATS = Path(__file__).parents[1] / "formats"


@pytest.mark.parametrize("end", ["stop", "kill"])
def test_the_next_server_adopts_running_jobs(yard, end):
    running = yard.hold("running", "--model", "t4")
    finishing = yard.hold("finishing", "--model", "a100")
    yard.submit("queued", 'echo x >> "$0.runs"', gpus=1, model="t4")
    until(lambda: yard.runs("running") and yard.runs("finishing"))
    if end == "stop":
        assert yard("stop").returncode == 0
    else:
        yard.kill_server()
    yard.release("finishing", 7)
    until(lambda: not Spool(yard.home.spool, 2, 1).has_shepherd())

    yard.wait_for("finishing", "failed")
    assert [(job["state"], job["exit_status"]) for job in yard.jobs()] == [
        ("running", None),
        ("failed", 7),
        ("pending", None),
    ]
    yard.release("running", 3)
    assert (running.wait(), finishing.wait()) == (3, 7)
    yard.wait_for("queued", "succeeded")
    assert [yard.runs(name) for name in ("running", "finishing", "queued")] == [1, 1, 1]


def test_run_streams_and_ends_while_no_server_runs(yard):
    process = yard.start(
        "run",
        "sh",
        "-c",
        "echo one; until [ -e go ]; do sleep .05; done; "
        "echo two; until [ -e end ]; do sleep .05; done; exit 4",
    )
    assert process.stdout.readline() == "one\n"
    yard("stop")
    (yard.folder / "go").touch()
    assert process.stdout.readline() == "two\n"
    assert not yard.home.has_server()
    (yard.folder / "end").touch()
    assert (process.wait(), process.stdout.read()) == (4, "")


def test_ctrl_c_works_while_no_server_runs(yard):
    process = yard.hold("job")
    process.stdout.readline()
    yard("stop")
    process.send_signal(signal.SIGINT)
    assert process.wait() == 130
    assert yard.job("job")["state"] == "cancelled"


def test_killing_the_server_again_and_again_loses_and_repeats_nothing(new_yard, box):
    yard = new_yard(box, config="slots = 3")
    names = [f"job{number}" for number in range(40)]
    for number, name in enumerate(names):
        yard.submit(
            name,
            f'mkdir "$GPUYARD_GPUS" || exit; echo x >> "$0.runs"; rmdir "$GPUYARD_GPUS"; exit {number}',
            gpus=1,
        )
        if number % 8 == 7:
            yard.kill_server()
    until(lambda: all(job["ended_at"] for job in yard.jobs()))
    assert [(job["name"], job["exit_status"]) for job in yard.jobs()] == list(
        zip(names, range(40), strict=True)
    )
    assert {yard.runs(name) for name in names} == {1}


@pytest.mark.parametrize(
    ("same_boot", "folder", "reason"),
    [
        (True, "spare-1", None),
        (True, "spare-1.withdrawn", None),
        (True, "spare-2", "its folder in the spool was deleted, so nobody knows how it ended"),
        (False, "spare-1", "the machine restarted while it ran"),
    ],
)
def test_a_recorded_attempt_runs_only_with_proof_that_it_has_not(yard, same_boot, folder, reason):
    boot_id = Path("/proc/sys/kernel/random/boot_id").read_text().strip() if same_boot else "earlier"
    (yard.home.spool / folder).mkdir(parents=True)
    launch = {"command": ["/bin/sh", "-c", "echo x >> job.runs"], "cwd": str(yard.folder)}
    scheduling_class = SchedulingClass(ResourceRequest(), Account("me", "", "all.q"))
    spec = JobSpec(scheduling_class, JobOptions(), RunSettings(os.geteuid()))
    memory = JobState([], 0, Ledger(), 0)
    with closing(Store(yard.home.database)) as store, store.transaction():
        store.save(
            event := JobsSubmitted([AdmittedJob("job", spec, {}, launch, None)]), memory.apply(event, 0)
        )
        allocation = Allocation.at(0, TaskId(1, 1), scheduling_class, (Grant("an old name", 1),))
        event = AttemptStarted(Attempt(memory.jobs[1], allocation, 1, "nonce", f"{boot_id} spare-1", []))
        store.save(event, memory.apply(event, 0))
        store.save_jobs(memory.jobs.values())
    job = yard.wait_for("job", "failed" if reason else "succeeded")
    assert (yard.runs("job"), job["reason"]) == (0 if reason else 1, reason)


def test_a_job_whose_folder_is_deleted_goes_on_and_runs_once(yard):
    yard.submit("job", gpus=1, stdout_path=os.devnull)
    yard.submit("talker", gpus=1)
    until(lambda: yard.runs("job") and Spool(yard.home.spool, 2, 1).size("stdout"))
    shutil.rmtree(yard.home.spool)
    yard.kill_server()
    assert [job["state"] for job in yard.jobs()] == ["running", "running"]
    yard.release("job")
    yard.release("talker")
    assert (yard.client.wait(1)["state"], yard.runs("job")) == ("succeeded", 1)
    assert "output was lost" in yard.wait_for("talker", "failed")["reason"]


def start_family(yard, **fields):
    """Start a task in which no process has the job's variables, and one has left its session."""
    script = "setsid env -i sleep 600 & echo $PPID $$ $! > pids; exec env -i sleep 600"
    yard.submit("family", script, **fields)
    pids = yard.folder / "pids"
    launcher, *family = map(int, until(lambda: pids.exists() and pids.read_text().split()))
    until(lambda: not any(Path(f"/proc/{pid}/environ").read_bytes() for pid in family))
    return parent_of(launcher), family


def parent_of(pid):
    return int(Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[1])


def submit_successor(yard, family, **fields):
    """Queue a job that fails if a process of the family is still alive when it starts."""
    files = " ".join(f"/proc/{pid}/status" for pid in family)
    yard.submit("next", f"! grep -s '^State:.[^ZX]' {files}", **fields)


# A task with a limit on its CPU time is started with a fork, and one without is spawned.
@pytest.mark.parametrize(("limits", "gpus"), [({"h_cpu": "600"}, 1), ({}, 1), ({}, 0)])
@pytest.mark.parametrize("kills_guard", [False, True])
@pytest.mark.parametrize("kills_server", [False, True])
def test_a_killed_shepherds_task_has_ended_before_the_next_starts(
    new_yard, box, limits, gpus, kills_guard, kills_server
):
    yard = new_yard(box, config="slots = 1")
    shepherd, family = start_family(yard, gpus=gpus, resources=limits)
    submit_successor(yard, family, gpus=gpus)
    if kills_server:
        yard.kill_server()
    if kills_guard:
        os.kill(parent_of(shepherd), signal.SIGKILL)
    os.kill(shepherd, signal.SIGKILL)
    if kills_server:
        # The guard needs no server, and neither does the dead man's switch.
        ends_alone = family[:1] if kills_guard else family
        until(lambda: not any(map(is_running, ends_alone)))
    until(lambda: all(job["ended_at"] for job in yard.jobs()))
    outcomes = [(job["state"], job["reason"]) for job in yard.jobs()]
    assert outcomes == [("failed", "its shepherd process died"), ("succeeded", None)]


def test_a_killed_shepherds_gpu_is_kept_from_other_servers_until_its_task_has_ended(new_yard, nvml):
    ours, theirs = new_yard(), new_yard()
    shepherd, family = start_family(ours, gpus=4, model="10de:20b5")
    guard = parent_of(shepherd)
    assert b"shepherd/__main__.py" in Path(f"/proc/{guard}/cmdline").read_bytes()
    ours.kill_server()
    os.kill(guard, signal.SIGSTOP)
    try:
        os.kill(shepherd, signal.SIGKILL)
        until(lambda: not is_running(shepherd))
        submit_successor(theirs, family, gpus=4, model="10de:20b5")
        until(lambda: "held by another gpuyard server" in (theirs.job("next")["reason"] or ""))
    finally:
        os.kill(guard, signal.SIGCONT)
    assert theirs.client.wait(1)["state"] == "succeeded"


def test_a_task_goes_on_when_only_the_guard_is_killed(yard):
    yard.submit("job", f"echo $PPID > launcher; {HOLD}")
    until(lambda: yard.runs("job"))
    guard = parent_of(parent_of(int((yard.folder / "launcher").read_text())))
    assert b"shepherd/__main__.py" in Path(f"/proc/{guard}/cmdline").read_bytes()
    os.kill(guard, signal.SIGKILL)
    yard.release("job", 5)
    assert (yard.client.wait(1)["exit_status"], yard("run", "true").returncode) == (5, 0)


def test_the_status_of_a_newer_shepherd_is_refused_and_left_alone(yard):
    yard.submit("job")
    until(lambda: yard.runs("job"))
    yard("stop")
    yard.release("job", 7)
    spool = Spool(yard.home.spool, 1, 1)
    until(lambda: not spool.has_shepherd())
    status = spool.status.read_text()
    spool.status.write_text(status.replace('"version": 3', '"version": 4'))
    assert_refused(yard("jobs"), "1.1.1/status is from a newer gpuyard")
    spool.status.write_text(status)
    assert yard.client.wait(1)["exit_status"] == 7


@pytest.mark.sqlite_only
def test_a_full_disk_refuses_new_jobs_and_keeps_the_status_of_running_ones(yard):
    require_root()
    # The server has the small disk to itself, in a mount namespace; the test reaches it through /proc.
    script = 'mount -t tmpfs -o size=1m,mode=700 none "$GPUYARD_HOME" && exec "$0" serve'
    environment = {**os.environ, **yard.variables}
    with subprocess.Popen(["unshare", "-m", "sh", "-c", script, GPUYARD], env=environment) as server:
        try:
            inside = Path(f"/proc/{server.pid}/root{yard.home.path}")
            yard.client.home = type(yard.home)(inside)
            until(yard.client.home.socket.exists)
            yard.submit("filler", f"cat /dev/zero > {yard.home.path}/fill; echo unstored; exit 6")
            until(lambda: (inside / "fill").exists() and not Spool(inside / "spool", 1, 1).has_shepherd())
            with pytest.raises(GpuyardError, match="disk is full"):
                yard.submit("refused", "true")
            (inside / "fill").unlink()
            assert yard.wait_for("filler", "failed")["exit_status"] == 6
            assert "output was lost" in yard.job("filler")["reason"]
            assert yard.submit("later", "true")["id"] == 2
            yard.wait_for("later", "succeeded")
        finally:
            server.terminate()


def restore(yard, version):
    with closing(sqlite3.connect(yard.home.database)) as database:
        database.executescript((FORMATS / f"jobs-{version}.sql").read_text())


@pytest.mark.sqlite_only
def test_schema_3_keeps_opening(yard):
    require_root()  # The stored job is root's.
    restore(yard, 3)
    assert [(job["exit_status"], job["held"]) for job in yard.jobs()] == [(3, False), (None, True)]
    yard.client.act("release", ["sweep"])
    assert yard.client.wait(2)["state"] == "succeeded"
    assert yard("logs", "2.2").stdout == "kept 2\n"


@pytest.mark.parametrize("version", [2, 3])
@pytest.mark.sqlite_only
def test_an_attempt_folder_and_a_config_of_version_1_keep_opening(yard, version):
    restore(yard, 3)
    shutil.copytree(FORMATS / f"attempt-{version}", yard.home.spool / "1.1.1", copy_function=shutil.copy)
    assert yard("logs", 1).stdout == "kept\n"
    ending = Spool(yard.home.spool, 1, 1).exit_result()
    assert (ending.exit_status, ending.usage["maxrss"] > 0) == (3, True)
    yard.reconfigure((FORMATS / "config-1.toml").read_text())
    config = yard.client.request("GET", "/v1/cluster")["config"]
    assert tomllib.loads(yard.home.config.read_text()).items() < config.items()


@pytest.mark.sqlite_only
def test_a_newer_or_damaged_database_is_refused_and_left_alone(yard):
    with closing(sqlite3.connect(yard.home.database)) as database:
        database.execute("PRAGMA user_version = 999")
    assert_refused(yard("jobs"), "schema 999", "upgrade")
    yard.home.database.write_text("not a database, but precious")
    assert_refused(yard("jobs"), "jobs.db can't be opened")
    assert yard.home.database.read_text() == "not a database, but precious"


def test_an_ended_jobs_environment_is_not_kept(yard):
    yard("run", "true", variables={"PASSWORD": "hunter2"})
    yard("stop")
    assert [
        path.name for path in yard.home.path.rglob("*") if path.is_file() and b"hunter2" in path.read_bytes()
    ] == []
