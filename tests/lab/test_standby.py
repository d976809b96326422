"""The leader is killed, or frozen and thawed, under load. Nothing is lost, and nothing starts twice."""

import shutil
import signal
import subprocess
import tempfile
import time
from contextlib import closing
from pathlib import Path

import pytest

from gpuyard.runners.kubernetes.worker.kit import shell_program
from tests.lab.takeover import Pair
from tests.support.postgresql import PostgreSQLServer
from tests.support.waiting import until

pytestmark = pytest.mark.xdist_group("one lab at a time")

TAKEOVER_S = 30
TASKS = 20_000
SUBMITTER = """
n=0
until [ -e enough ]; do
  n=$((n + 1))
  qsub -terse -N s$n -h -b y true >> acknowledged || exit
  qstat > /dev/null || exit
done
"""


@pytest.fixture(scope="module")
def database(lab):
    with tempfile.TemporaryDirectory() as folder:
        server = PostgreSQLServer(Path(folder), prefix=[lab.state / "in"])
        yield server
        server.stop()


@pytest.fixture
def pair(lab, database, tmp_path):
    with closing(Pair(lab, tmp_path, database.new_url(), "copy_output_mib = 1\n")) as made:
        yield made
        made.leader.end_all_jobs()
        assert "Traceback" not in made.standby.log()


def lines(file):
    return file.read_text().split() if file.exists() else []


class Load:
    """An array that keeps four pods busy, a long job with a client that follows it, and a stream of qsub."""

    def __init__(self, pair):
        self.pair, self.runs, self.acknowledged = pair, pair.shared / "runs", pair.shared / "acknowledged"
        script = "echo $GPUYARD_TASK_ID >> runs; echo output of $GPUYARD_TASK_ID"
        self.array = int(pair.out(f"gpuyard submit --array 1-{TASKS}%4 -- sh -c '{script}'"))
        self.long = pair.background(
            "gpuyard run --name long --gpus 0 -- sh -c 'echo x >> long; echo before; "
            "until [ -e enough ]; do sleep 0.2; done; echo after; exit 7'"
        )
        self.submitter = pair.background(SUBMITTER)
        until(lambda: lines(pair.shared / "long"))
        self.await_progress()

    def await_progress(self):
        before = len(lines(self.runs)), len(lines(self.acknowledged))
        until(lambda: len(lines(self.runs)) > before[0] + 20)
        until(lambda: len(lines(self.acknowledged)) > before[1] + 2 or self.submitter.poll() is not None)
        assert self.submitter.poll() is None, self.submitter.stderr.read()

    def finish(self):
        pair, leader = self.pair, self.pair.leader
        (pair.shared / "enough").touch()
        assert self.submitter.wait(120) == 0, self.submitter.stderr.read()
        assert (self.long.communicate(timeout=120)[0], self.long.returncode) == ("before\nafter\n", 7)
        assert lines(pair.shared / "long") == ["x"]
        stored = [(job["id"], job["name"]) for job in leader.jobs() if job["held"]]
        assert stored == [(int(job), f"s{n}") for n, job in enumerate(lines(self.acknowledged), 1)]

        pair.out(f"qhold {self.array}")
        until(lambda: not leader.client.request("GET", f"/v1/jobs/{self.array}")["tasks"]["running"])
        until(lambda: not leader.pods_of(self.array))
        records, ran = leader.records(self.array), sorted(map(int, lines(self.runs)))
        assert [(each["task"], each["attempt"], each["exit_status"]) for each in records] == [
            (task, 1, 0) for task in ran
        ]
        assert ran == list(range(1, len(ran) + 1))
        for task in (ran[0], ran[len(ran) // 2], ran[-1]):
            assert pair.out(f"gpuyard logs {self.array}.{task}") == f"output of {task}\n"


def timed_takeover(pair, signal_number):
    began = time.monotonic()
    old = pair.fail_over(signal_number)
    print(f"{signal_number.name}: the standby served after {time.monotonic() - began:.1f} s")
    assert time.monotonic() - began < TAKEOVER_S
    return old


def test_the_leader_is_killed_under_load(pair):
    load = Load(pair)
    timed_takeover(pair, signal.SIGKILL)
    load.await_progress()
    load.finish()


def assert_pod_refuses_the_earlier_term(pair):
    """Whenever a frozen leader thaws, this keeps it from giving a task a second time."""
    (long,) = (job["id"] for job in pair.leader.jobs() if job["name"] == "long")
    (pod,) = pair.leader.pods_of(long)
    shell = [pair.user.lab.state / "kubectl", "exec", "-i", pod["metadata"]["name"], "--", "sh"]

    def run(script):
        return subprocess.run(shell, input=script, capture_output=True).stdout.decode()

    earlier, later = until(lambda: len(terms := run(b"cd /gpuyard; ls term.*").split()) == 2 and terms)
    answers = [
        run(shell_program("control") + f"control {term.partition('.')[2]}; echo admitted".encode())
        for term in (earlier, later)
    ]
    assert answers == ["", "admitted\n"]


@pytest.mark.slow
def test_the_leader_is_frozen_and_thawed_under_load_and_later_leads_again(pair):
    load = Load(pair)
    frozen = timed_takeover(pair, signal.SIGSTOP)
    load.await_progress()
    assert_pod_refuses_the_earlier_term(pair)
    frozen.server.send_signal(signal.SIGCONT)
    until(lambda: "is a standby" in frozen.log().partition("starts anew")[2])
    load.await_progress()
    timed_takeover(pair, signal.SIGKILL)
    load.await_progress()
    load.finish()


@pytest.mark.slow
def test_both_servers_outlast_a_restart_of_the_database(pair, database):
    load = Load(pair)
    database.stop()
    until(lambda: all("waits for its database" in each.log() for each in pair.servers))
    pair.standby.server.send_signal(signal.SIGSTOP)
    database.start()
    until(lambda: pair.leader.log().count("serving") == 2)
    pair.route_to(pair.leader)
    pair.standby.server.send_signal(signal.SIGCONT)
    until(lambda: pair.standby.log().count("is a standby") == 2)
    load.await_progress()
    load.finish()


@pytest.mark.slow
def test_folders_files_and_steps_outlast_the_leaders_disk(pair, tmp_path):
    (work := tmp_path / "work").mkdir()
    (work / "input").write_text("sent\n")
    assert pair.out(
        "qsub -terse -cwd -b y 'cp input first'; "
        "qsub -terse -cwd -h -hold_jid 1 -b y 'cat input first > second'; "
        "gpuyard submit -- sh -c 'head -c 2000000 /dev/zero; echo small >&2' > /dev/null",
        cwd=work,
    ).split() == ["1", "2"]
    until(lambda: [job["state"] for job in pair.leader.jobs()] == ["succeeded", "pending", "succeeded"])
    pair.out("gpuyard-slurm sbatch -o /dev/null --wrap 'sleep 600'")
    step = "gpuyard-slurm srun --jobid=4 sh -c 'echo $SLURM_STEP_ID'"
    until(lambda: pair.leader.jobs()[3]["state"] == "running")
    assert pair.out(step) == "0\n"
    shutil.rmtree(pair.fail_over().home.path)

    assert pair.out(step) == "1\n"

    pair.out("qrls 2", cwd=work)
    assert pair.leader.client.wait(2)["state"] == "succeeded"
    pair.out("gpuyard fetch 1 2", cwd=work)
    assert [(work / name).read_text() for name in ("first", "second")] == ["sent\n", "sent\nsent\n"]
    too_large = pair.sh("gpuyard logs 3")
    assert (too_large.returncode, "over copy_output_mib" in too_large.stderr) == (1, True), too_large
    pair.out("gpuyard clean 3")
    assert "discarded" in pair.sh("gpuyard logs 3").stderr
