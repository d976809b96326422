"""One launcher starts job after job. None inherits from another, and no user gains by signalling it."""

import os
import signal
from contextlib import closing

import pytest

from tests.cluster.cgroups import missing_cgroups
from tests.support.machines import a100_box
from tests.support.requirements import require
from tests.support.shared_machine import SharedMachine
from tests.support.waiting import until

PROBE = 'echo $PPID; umask; pwd; ulimit -n; echo "$SECRET"; exec ls /proc/self/fd'


def run_in_turn(yard, *jobs):
    """Returns each job's output. They are released together, so that the launcher has no time to leave."""
    common = {"kind": "batch", "hold": True, "merge_output": True}
    ids = [
        yard.submit("job", script, stdout_path=f"{yard.folder}/out{number}", **common, **more)
        for number, (script, more) in enumerate(jobs)
    ]
    yard.out("qrls '*'")
    for each in ids:
        yard.client.wait(each["id"])
    return [(yard.folder / f"out{number}").read_text().splitlines() for number in range(len(jobs))]


def test_a_job_inherits_nothing_from_the_one_before(new_yard, tmp_path):
    yard = new_yard(a100_box(tmp_path / "box"), config="slots = 1")
    plain = {"umask": 0o022, "limits": {}}
    odd = {"umask": 0o177, "limits": {"NOFILE": 50}, "cwd": "/usr", "environment": {"SECRET": "s"}}
    before, middle, after = run_in_turn(yard, (PROBE, plain), (PROBE, odd), (PROBE, plain))
    assert middle[1:5] == ["0177", "/usr", "50", "s"]
    assert before[1:] == after[1:]
    # The last is the folder that `ls` reads.
    assert after[5:] == ["0", "1", "2", "3"]


def test_short_tasks_share_a_launcher_and_each_has_its_own_cpu_time(new_yard, tmp_path):
    yard = new_yard(a100_box(tmp_path / "box"), config="slots = 1")
    spin = "echo $PPID; i=0; while [ $i -lt 200000 ]; do i=$((i + 1)); done"
    outputs = run_in_turn(yard, (spin, {}), *[("echo $PPID", {})] * 9)
    assert len({launcher for (launcher,) in outputs}) < 5
    busy, idle = (float(yard.out(f"qacct -j {job} | awk '$1 == \"cpu\" {{print $2 + 0}}'")) for job in (1, 2))
    assert idle < busy / 4


def test_a_program_that_dies_with_its_parent_runs_to_its_end(yard):
    assert yard.out("qrsh 'exec setpriv --pdeathsig KILL sh -c \"sleep 1.5; echo done\"'") == "done\n"


def test_a_job_that_hangs_on_its_input_file_can_be_suspended_and_cancelled(yard):
    os.mkfifo(fifo := yard.folder / "never")
    job = yard.submit("job", "true", kind="batch", stdin_path=str(fifo))["id"]
    yard.wait_for("job", "running")
    yard.out(f"qmod -sj {job}; gpuyard cancel {job}")
    assert yard.wait_for("job", "cancelled")["signal"] == signal.SIGTERM


def test_each_task_and_its_commands_have_cgroups_of_their_own_which_the_launcher_leaves(tmp_path):
    require(not missing_cgroups(), missing_cgroups())
    a100_box(tmp_path / "box")
    own = "grep :devices: /proc/self/cgroup"
    script = f"""{own}; gpuyard exec $JOB_ID.$SGE_TASK_ID -- {own} 2> /dev/null
        until grep -q ":devices:/gpuyard$" /proc/$PPID/cgroup; do :; done"""
    with closing(SharedMachine(tmp_path, "slots = 1", has_cgroups=True)) as machine:
        machine.out("alice", f"echo '{script}' | qsub -sync y -V -cwd -j y -o seen -t 1-2 -l h_rt=60")
        first, its_command, second, _ = (machine.jobs_folder("alice") / "seen").read_text().split()
        assert ":/gpuyard/" in first
        assert first == its_command != second
        assert machine.out("root", "find /sys/fs/cgroup/*/gpuyard -mindepth 1 -type d") == ""


@pytest.fixture(scope="module")
def machine(tmp_path_factory):
    a100_box((folder := tmp_path_factory.mktemp("shared")) / "box")
    made = SharedMachine(folder, "slots = 1")
    yield made
    made.close()


@pytest.mark.xdist_group("shared launcher")
class TestSystemService:
    def test_each_job_runs_as_its_own_owner(self, machine):
        users = ["alice", "bob", "alice", "alice"]
        for user in users:
            machine.out(user, "echo 'id -un; grep CapPrm /proc/$PPID/status' | qsub -h -cwd -j y -o who")
        machine.out("root", "qrls -u '*'")
        until(lambda: not machine.out("root", "qstat -u '*'"))
        for user in set(users):
            expected = f"{user}\nCapPrm:\t0000000000000000\n" * users.count(user)
            assert (machine.jobs_folder(user) / "who").read_text() == expected

    def test_a_job_outlives_a_launcher_that_its_owner_kills(self, machine):
        script = "until gpuyard exec $JOB_ID -- true; do :; done; kill -9 $PPID; sleep 0.2; exit 7"
        assert machine.sh("alice", f"echo '{script}' | qsub -sync y -V").returncode == 7

    def test_a_stopped_launcher_does_not_keep_the_slot_past_the_time_limit(self, machine):
        machine.sh("alice", "echo 'kill -STOP $PPID; sleep 600' | qsub -sync y -l h_rt=1 -N stopper")
        assert "exit_status  137" in machine.out("alice", "qacct -j stopper")
