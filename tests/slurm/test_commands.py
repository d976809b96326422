"""Slurm's commands, where the transcripts can't speak for them."""

import os
import re
import subprocess
import sys
from contextlib import closing

import pytest

from gpuyard.dialects.slurm.commands import COMMANDS, link_commands
from tests.support.command import slow_imports
from tests.support.machines import a100_box
from tests.support.shared_machine import INSIDE, SharedMachine
from tests.support.waiting import until
from tests.support.yard import GPUYARD, assert_refused, gpuyard


def test_a_script_gets_its_gpus_its_log_folder_and_the_commands(yard):
    script = (
        "echo $SLURM_GPUS_ON_NODE $GPUYARD_GPUS; squeue -h -j $SLURM_JOB_ID -o %T; scontrol show hostnames"
    )
    yard.out(f"sbatch -W --export=NIL --gres=gpu:t4:1 -o 'logs/%u/%j.out' --wrap '{script}'")
    assert yard.out("cat logs/*/1.out") == f"1 0000:ca:00.0\nRUNNING\n{yard.jobs()[0]['hosts'][0]}\n"


def test_a_usual_submission_needs_none_of_the_slow_modules(yard):
    yard.serve()
    header = "#SBATCH --gres=gpu:t4:1 -N 1 -c 2 --mem=1G -t 1-12 -J train -o %j.out --export=ALL,A=1"
    (yard.folder / "job.sh").write_text(f"#!/bin/sh\n# A comment.\n{header}\ntrue\n")
    assert not slow_imports(yard, "slurm.main", "sbatch -H job.sh")


def test_a_job_of_another_dialect_keeps_its_path_and_is_listed(yard):
    yard.submit("plain", gpus=2, tasks="1-3", max_running=1, environment={"PATH": "/usr/bin:/bin"})
    yard.wait_for("plain", "running")
    assert yard.out("squeue -h -S i -o '%i %t %b'") == "1_1 R gres:gpu:2\n1_[2-3%1] PD gres:gpu:2\n"
    assert "qalter" in yard.sh("scontrol update JobId=1 Gres=gpu:1").stderr
    assert (
        yard.out("scancel -t PD -n plain; sacct -nP -j 1 -o jobid,state")
        == "1_1|RUNNING\n1_[2-3%1]|CANCELLED\n"
    )
    assert "slurm" not in yard.environment_of(variables={"PATH": "/usr/bin:/bin"})["PATH"]


def test_an_update_changes_what_a_waiting_job_gets(yard):
    script = "echo $SLURM_JOB_NAME $SLURM_CPUS_ON_NODE $SLURM_GPUS_ON_NODE $SLURM_MEM_PER_NODE $GPUYARD_GPUS"
    yard.out(f"sbatch -H -t 10 --gres=gpu:a100:2 --mem-per-cpu=1G --wrap '{script}'")
    changes = "Name=new CPUsPerTask=3 gres=gpu:t4:1 MinMemoryNode=500 StdOut=new.out TimeLimit+=5"
    assert (
        yard.out(f"scontrol update job 1 {changes}; squeue -h -o %l; scontrol release name=new") == "15:00\n"
    )
    yard.wait_for("new", "succeeded")
    assert yard.out("cat new.out") == "new 3 1 500 0000:ca:00.0\n"


def test_a_long_array_with_a_step_stays_one_short_line(yard):
    listing = "squeue -h -o %i"
    assert yard.out(f"sbatch -QH -a 0-999999:3 --wrap true; {listing}") == "1_[0-999999:3]\n"
    assert yard.out(f"scancel '1_[9-90]'; {listing}") == "1_[0,3,6,93-999999:3]\n"


def test_scontrol_outlives_the_signal_of_the_requeue_that_it_asks_for(yard):
    script = (
        'trap : TERM; [ "$SLURM_RESTART_COUNT" = 5 ] || scontrol requeue $SLURM_JOB_ID; echo $? >> statuses'
    )
    assert yard.out(f"sbatch -QW --wrap '{script}'; cat statuses") == "0\n" * 6


def test_a_drained_node_shows_its_reason(yard):
    drain = "scontrol update NodeName=$(sinfo -h -o %N) State=DRAIN Reason='bad fan'"
    assert yard.out(f"{drain}; sbatch -Q --wrap true; sinfo -hR -o '%E|%t'") == "bad fan|drain\n"
    assert yard.out("squeue -h -o %R") == "(ReqNodeNotAvail)\n"
    yard.out("scontrol update NodeName=$(sinfo -h -o %N) State=RESUME")
    yard.wait_for("wrap", "succeeded")


def test_a_rerun_keeps_the_defaults_for_steps(yard):
    yard.out(
        "sbatch -W --gpu-bind=none --open-mode=append -o out --wrap 'echo $SLURM_GPU_BIND $SLURM_OPEN_MODE'"
    )
    assert yard.out("gpuyard wait $(gpuyard rerun 1) > /dev/null; cat out") == "none a\n" * 2


def test_a_script_from_windows_runs(yard):
    (yard.folder / "job.sh").write_bytes(b"\xef\xbb\xbf#!/bin/sh\r\n#SBATCH -J saved -o %x\r\necho fine\r\n")
    assert yard.out("sbatch -QW job.sh; cat saved") == "fine\n"


def test_users_see_each_others_jobs_but_not_their_paths_and_change_only_their_own(tmp_path):
    a100_box(tmp_path / "box")
    link_commands(str(tmp_path / "slurm"))
    machine = SharedMachine(tmp_path, "slots = 4\n[projects.vision]\ngroups = ['vision']\n[projects.open]")

    def sh(user, script):
        return machine.sh(user, f"PATH={INSIDE}/slurm:$PATH; {script}")

    try:
        sh("alice", "sbatch -J shared -t 5 --wrap 'sleep 600'")
        until(lambda: sh("bob", "squeue -h -o '%u %t %Z %o'").stdout == "alice R (null) (null)\n")
        assert sh("bob", "sacct -n; squeue -h --me; scancel -n shared").stdout == ""
        assert sh("bob", "sacctmgr -nP list user bob format=account").stdout == "open\n"
        for command in (
            "scancel 1",
            "scontrol requeue 1",
            "scontrol write batch_script 1 -",
            "scancel -n ''",
        ):
            assert (result := sh("bob", command)).returncode == 1, command
            assert "sleep" not in result.stdout
        extend = "scontrol update JobId=1 TimeLimit=+1:00:00; squeue -h -o '%t %l %Z'"
        assert sh("root", extend).stdout == "R 1:05:00 /home/alice/jobs\n"
    finally:
        machine.close()


def test_under_the_system_service_tasks_run_as_their_owner_and_nobody_else_adds_one(tmp_path):
    a100_box(tmp_path / "box")
    link_commands(str(tmp_path / "slurm"))
    with closing(SharedMachine(tmp_path, "slots = 4")) as machine:

        def sh(user, script):
            return machine.sh(user, f"PATH={INSIDE}/slurm:$PATH; {script}")

        step = 'srun -l --gpus-per-task=1 sh -c "id -un; printenv CUDA_VISIBLE_DEVICES"'
        sh("alice", f"sbatch -W -n2 --gres=gpu:a100:2 -o out --wrap '{step}'")
        lines = sorted((machine.jobs_folder("alice") / "out").read_text().splitlines())
        assert lines[1::2] == ["0: alice", "1: alice"]
        assert len({re.fullmatch(r"\d: (GPU-[-\w]+)", line)[1] for line in lines[::2]}) == 2
        assert sh("alice", "seq 3 | srun -G1 wc -l").stdout == "3\n"
        job = sh("alice", "sbatch --parsable --wrap 'sleep 600'").stdout.strip()
        refused = sh("bob", f"srun --jobid={job} --overlap id")
        assert (refused.returncode, refused.stdout, "belongs to alice" in refused.stderr) == (1, "", True)


def test_slurm_commands_never_shadows_a_real_slurm(tmp_path):
    (real := tmp_path / "real").mkdir()
    (real / "sbatch").write_text("#!/bin/sh\n")
    (real / "sbatch").chmod(0o755)
    folder = tmp_path / "my commands"

    def install(target, *search_path):
        return gpuyard("slurm-commands", target, env={**os.environ, "PATH": ":".join(map(str, search_path))})

    assert not [name for name in COMMANDS if GPUYARD.with_name(name).exists()]
    assert_refused(install(real, real), "is not gpuyard's")
    assert_refused(install(folder, folder, real), "would shadow")
    assert not folder.exists()
    line = install(folder, real).stdout
    assert install(folder, real).stdout == line
    found = subprocess.run(["sh", "-c", f"{line}sinfo --version"], capture_output=True, text=True)
    assert found.stdout == "slurm 22.05.8\n"


@pytest.mark.parametrize("name", ["sbatch", "squeue", "sacct", "scancel", "scontrol", "sinfo"])
def test_the_commands_import_nothing_slow(name):
    program = f"import sys, gpuyard.slurm.main, gpuyard.slurm.{name}; print(*sys.modules)"
    modules = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True).stdout.split()
    assert f"gpuyard.slurm.{name}" in modules
    assert not {"pydantic", "typer", "rich", "dataclasses", "ssl", "subprocess", "asyncio"} & set(modules)
