"""Arrays, dependencies, limits and policy, on a running server."""

import json
import os
import signal
import sys
import time
from pathlib import Path

import pytest

from gpuyard.common.errors import RefusedError
from gpuyard.jobs.spool import Spool
from tests.support.waiting import until
from tests.support.yard import assert_refused

# Each task runs until the file NAME.TASK holds its exit status.
TASK = 'f="$0.$GPUYARD_TASK_ID"; until [ -s "$f" ]; do sleep 0.05; done; exit $(cat "$f")'


def running(yard, job):
    rows = yard.client.request("GET", "/v1/tasks")["rows"]
    return [int(row[9]) for row in rows if row[0] == job and row[10]]


def test_native_commands_submit_explain_and_account(yard):
    (yard.folder / "job.sh").write_text(
        '#$ -N sweep -l gpu=3\necho "$SGE_TASK_ID $1 $WORD $SGE_GPU"; exit $SGE_TASK_ID'
    )
    yard.submit("first", gpus=5, runtime_s=3600)
    options = ("--gpus", 1, "--model", "t4", "--array", "2-3", "--time", "90m", "--memory", "1gb", "--json")
    job = json.loads(yard("submit", *options, "job.sh", "--", "-x", variables={"WORD": "kept"}).stdout)
    assert (job["name"], job["array"], job["request"]["runtime_s"]) == ("sweep", "2-3:1", 5400)
    why = json.loads(yard("why", 2, "--json").stdout)
    assert (why["reason"], why["ahead"], why["reserved"]) == ("needs 1 t4 GPU; 0 of 1 free", 0, True)
    assert why["expected_start"] == pytest.approx(yard.job("first")["started_at"] + 3600)
    assert f"expected start: {time.ctime(why['expected_start'])}" in yard.out("qstat -j 2")
    yard.release("first")
    assert yard("logs", "-f", "2.3").stdout == "3 -x kept 4\n"
    ended = yard.client.wait(2)
    assert (ended["state"], ended["exit_status"], ended["tasks"]["failed"]) == ("failed", 2, 2)
    (usage,) = json.loads(yard("usage", "--json").stdout)["usage"]
    records = list(yard.client.pages("/v1/accounting", "records"))
    held_s = sum(each["gpus"] * (each["ended_at"] - each["started_at"]) for each in records)
    assert (usage["tasks"], usage["gpu_hours"]) == (3, pytest.approx(held_s / 3600))


def test_a_queued_job_is_warned_of_a_size_without_its_unit(yard):
    result = yard.sh("qsub -h -b y -l gpu=1,gpu_mem=40 true")
    assert (result.returncode, result.stderr.count("-l gpu_mem=40 is in bytes")) == (0, 1)


@pytest.mark.sqlite_only
def test_an_array_of_millions_is_a_range_that_survives_a_kill(yard):
    yard.submit("sweep", TASK, tasks="1-10000000", max_running=2)
    yard.client.act("hold", ["1.3-4"])
    yard.client.act("cancel", ["1.5-9999999"])
    assert (running(yard, 1), yard.home.database.stat().st_size < 1 << 20) == ([1, 2], True)
    yard.kill_server()
    yard.release("sweep.1")
    until(lambda: running(yard, 1) == [2, 10_000_000])
    for task in (2, 3, 4, 10_000_000):
        yard.release(f"sweep.{task}")
    assert "it is held" in yard.wait_for("sweep", "pending")["reason"]
    yard.client.act("release", ["sweep"])
    tasks = yard.client.wait(1)["tasks"]
    assert (tasks["succeeded"], tasks["cancelled"]) == (5, 9_999_995)
    with pytest.raises(RefusedError, match="more than 10000000 tasks"):
        yard.submit("long", tasks="1-10000001")


def test_every_task_runs_once_however_often_the_server_is_killed(new_yard, box):
    yard = new_yard(box, config="slots = 4")
    files = {"stdout_path": "/dev/null", "stderr_path": "/dev/null"}
    yard.submit(
        "sweep", "echo $SGE_TASK_ID >> ran; exit $((SGE_TASK_ID % 7))", tasks="1-300", kind="batch", **files
    )
    for count in (40, 140):
        until(lambda count=count: yard.job("sweep")["tasks"]["failed"] > count)
        yard.kill_server()
    yard.client.wait(1)
    assert sorted(map(int, (yard.folder / "ran").read_text().split())) == list(range(1, 301))
    records = yard.client.pages("/v1/accounting", "records")
    assert [(each["task"], each["exit_status"]) for each in records] == [(n, n % 7) for n in range(1, 301)]


def test_dependencies_need_an_end_a_success_or_the_twin_task(yard):
    yard.submit("parent", TASK, tasks="1-2")
    yard.submit("twin", TASK, tasks="1-2", after_each=["parent"])
    yard.submit("whatever", "true", after=["par*"])
    for job in range(4, 8):
        yard.submit(f"chain{job}", "true", after_ok=[1 if job == 4 else job - 1])
    with pytest.raises(RefusedError, match="would wait for each other"):
        yard.client.request("PATCH", "/v1/jobs/4", {"after": [7]})
    yard.kill_server()
    yard.release("parent.2")
    until(lambda: running(yard, 2) == [2])
    assert yard.job("whatever")["reason"] == "it waits for job 1"
    yard.release("parent.1", 1)
    yard.wait_for("whatever", "succeeded")
    assert [(job["state"], job["started_at"]) for job in yard.jobs()[3:]] == [("cancelled", None)] * 4
    assert yard.job("chain7")["reason"] == "job 6, which it waited for, did not succeed"
    with pytest.raises(RefusedError, match="job 1 did not succeed"):
        yard.submit("late", "true", after_ok=["parent"])
    assert yard.client.wait(yard.submit("fine", "true", after_ok=[3])["id"])["state"] == "succeeded"


def test_a_job_ends_at_its_limits_with_no_server_running_and_starts_at_its_time(yard):
    yard.submit("slow", "sleep 600", runtime_s=1)
    yard.submit(
        "greedy",
        f"{sys.executable} -c 'x = b\"x\" * (90 << 20); import signal; signal.pause()'",
        memory_mib=50,
    )
    not_before = time.time() + 1
    yard.submit("later", "true", not_before=not_before)
    yard.kill_server()
    until(lambda: all(Spool(yard.home.spool, job, 1).exit_result() for job in (1, 2)))
    assert [(job["exit_status"], job["reason"]) for job in yard.jobs()[:2]] == [
        (137, "it went over its run time of 1 s"),
        (137, "it went over its 50 MiB of memory"),
    ]
    assert yard.client.wait(3)["started_at"] >= not_before
    not_before = time.time() + 0.3
    assert (
        yard.client.wait(yard.submit("soon", "true", not_before=not_before)["id"])["started_at"] >= not_before
    )


def test_a_jobs_scratch_folder_is_private_and_goes_with_it(yard):
    script = "echo $TMPDIR; stat -c %a $TMPDIR; mkdir $TMPDIR/a; touch $TMPDIR/a/b; chmod 500 $TMPDIR/a"
    folder, mode = yard.out(f"qrsh '{script}'").split()
    assert (mode, Path(folder).parent.exists()) == ("700", False)


def test_only_a_rerunnable_job_is_preempted_or_run_again_when_it_is_lost(yard):
    yard.reconfigure("slots = 16\npreempt = true")
    script = "echo $PPID; exec sleep 600"
    yard.submit("fixed", script, gpus=4, model="a100", priority=-1)
    yard.submit("movable", script, gpus=1, model="t4", priority=-1, rerun=True)
    follower = yard.start("logs", "-f", 2)
    follower.stdout.readline()
    yard.submit("urgent", "true", gpus=1)
    os.kill(int(follower.stdout.readline()), signal.SIGKILL)
    follower.stdout.readline()
    assert [(job["state"], job["attempt"]) for job in yard.jobs()] == [
        ("running", 1),
        ("running", 3),
        ("succeeded", 1),
    ]
    assert [each["cause"] for each in yard.client.pages("/v1/accounting", "records", job=2)] == [
        "preempted",
        "lost",
    ]


def test_fractions_licences_and_quotas_follow_a_reload(yard):
    config = 'slots = 16\ngpu_fractions = true\n[resources.seat]\nids = ["a", "b"]\n[[quotas]]\ngpus = {}'
    yard.reconfigure(config.format(1))
    script = "echo $GPUYARD_GPUS $GPUYARD_GPU_FRACTION $SGE_HGR_seat > $0; sleep 600"
    for name in "xy":
        yard.submit(name, script, gpu_fraction=0.5, model="t4", kind="batch", resources={"seat": "1"})
    assert "1 GPUs; 1 taken" in yard.submit("whole", gpus=1)["reason"]
    assert yard.submit("seated", resources={"seat": "1"})["reason"] == "needs 1 of seat; 0 of 2 free"
    assert_refused(yard("run", "--gpus", 2, "true"), "quota", "ask for less")
    until(lambda: yard.sh("cat x y").stdout == "0000:ca:00.0 0.5 a\n0000:ca:00.0 0.5 b\n")
    yard.home.config.write_text("[queues.gpu.q]")
    assert_refused(yard("reload"), 'needs quotes, as in "gpu.q"', "unchanged")
    yard.home.config.write_text(config.format(2))
    os.kill(yard.client.request("GET", "/v1/server")["pid"], signal.SIGHUP)
    yard.wait_for("whole", "running")


def test_a_parallel_job_on_one_machine_has_torchruns_variables(yard):
    script = "qrsh -pe torch 4 -l gpu=2 'echo $PET_NNODES $PET_NPROC_PER_NODE $NODE_RANK $PET_MASTER_ADDR'"
    assert yard.out(script) == "1 2 0 127.0.0.1\n"
