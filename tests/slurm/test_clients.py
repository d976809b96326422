"""Workflow tools that were written for Slurm, unmodified, on loopback."""

import pytest

from tests.support.requirements import require_tool
from tests.support.waiting import until
from tests.tools.table import CLIENTS

SUBMITIT = """
import os, submitit

def ranks():
    job = submitit.JobEnvironment()
    return job.global_rank, job.num_tasks, os.environ["SLURM_GPUS_ON_NODE"]

executor = submitit.AutoExecutor("logs")
executor.update_parameters(timeout_min=5, slurm_array_parallelism=2)
array = executor.map_array(pow, [2, 3, 4], [2, 2, 2])
executor.update_parameters(tasks_per_node=2, gpus_per_node=2, mem_gb=2, slurm_partition="all.q")
job = executor.submit(ranks)
print(executor.cluster, [each.result() for each in array], job.results(), array[2].job_id)
"""
CHECKPOINTS = """
import os, pathlib, submitit, time

class Training(submitit.helpers.Checkpointable):
    saved = 0

    def __call__(self):
        while not self.saved:
            pathlib.Path("started").touch()
            time.sleep(0.1)
        return self.saved, os.environ["SLURM_RESTART_COUNT"]

    def checkpoint(self):
        self.saved += 1
        return super().checkpoint()

executor = submitit.AutoExecutor("logs")
executor.update_parameters(timeout_min={minutes}, slurm_signal_delay_s={warning_s})
job = executor.submit(Training())
print(job.result())
"""
DASK = """
import os
from dask.distributed import Client
from dask_jobqueue import SLURMCluster

scheduler = {"host": "127.0.0.1", "dashboard_address": None}
worker = {"worker_extra_args": ["--host", "127.0.0.1", "--no-dashboard"], "nanny": False}
queue = {"queue": "all.q", "walltime": "00:10:00", "job_extra_directives": ["--gres=gpu:1"]}
size = {"n_workers": 1, "cores": 1, "memory": "1GB", "log_directory": "logs"}
with SLURMCluster(scheduler_options=scheduler, **size, **worker, **queue) as cluster:
    with Client(cluster) as client:
        print(client.submit(sum, range(10)).result(), client.submit(os.getenv, "SLURM_GPUS_ON_NODE").result())
"""
PARSL = """
import parsl
from parsl.executors import HighThroughputExecutor
from parsl.launchers import SrunLauncher
from parsl.providers import SlurmProvider

@parsl.python_app
def work(number):
    import os
    return number * 2, os.environ["SLURM_CPUS_ON_NODE"]

provider = SlurmProvider(partition="all.q", gpus_per_node=2, launcher=SrunLauncher())
executor = HighThroughputExecutor(address="127.0.0.1", max_workers_per_node=1, provider=provider)
with parsl.load(parsl.Config([executor], usage_tracking=0)):
    print(*work(21).result(), *(status.state.name for status in provider.status(list(provider.resources))))
"""
SNAKEFILE = """
rule all:
    input: expand("{part}.txt", part=["a"])

rule part:
    output: "{part}.txt"
    resources: runtime=10, mem_mb=2000, gpu=1, gpu_model="a100", slurm_account="vision"
    shell: "echo {wildcards.part} $SLURM_JOB_ACCOUNT $SLURM_GPUS_ON_NODE > {output}"

rule broken:
    output: "never"
    shell: "false"
"""
SNAKEMAKE = "snakemake --executor slurm --jobs 2 --slurm-init-seconds-before-status-checks 1"
SNAKEMAKE += " --seconds-between-status-checks 1"
# Nextflow itself is not run. This is the header that it writes.
NEXTFLOW = """#!/bin/bash
#SBATCH -J nf-align_(1)
#SBATCH -o .command.log
#SBATCH --no-requeue
#SBATCH --signal B:USR2@30
#SBATCH -c 2
#SBATCH -t 01:00:00
#SBATCH --mem 1024M
#SBATCH --array 0-1
#SBATCH --gres=gpu:1
echo $SLURM_ARRAY_TASK_ID > task.$SLURM_ARRAY_TASK_ID
"""


@pytest.fixture(autouse=True)
def programs(monkeypatch):
    monkeypatch.setenv("CLIENTS", str(require_tool(CLIENTS) / "bin"))


def python(yard, program):
    (yard.folder / "main.py").write_text(program)
    return yard.out("PATH=$CLIENTS:$PATH python main.py")


def test_submitit_runs_an_array_and_a_job_of_two_tasks(yard):
    assert python(yard, SUBMITIT) == "slurm [4, 9, 16] [(0, 2, '2'), (1, 2, '2')] 1_2\n"


def test_submitit_saves_and_is_requeued_when_it_is_preempted(yard):
    yard.reconfigure("slots = 1\npreempt = true")
    (yard.folder / "main.py").write_text(CHECKPOINTS.format(minutes=60, warning_s=30))
    client = yard.start("-c", "PATH=$CLIENTS:$PATH exec python main.py", program="bash")
    until((yard.folder / "started").exists)
    yard.out("sbatch --wait --priority=100 --wrap true")
    assert client.communicate(timeout=120)[0] == "(1, '1')\n"
    assert yard.out("sacct -nPXD -j 1 -o state") == "PREEMPTED\nCOMPLETED\n"


@pytest.mark.slow
def test_submitit_saves_and_is_requeued_before_its_time_limit(yard):
    assert python(yard, CHECKPOINTS.format(minutes=1, warning_s=35)) == "(1, '1')\n"
    until(lambda: yard.out("sacct -nPXD -j 1 -o state") == "REQUEUED\nCOMPLETED\n")


@pytest.mark.slow
def test_dask_jobqueue(yard):
    assert python(yard, DASK) == "45 1\n"
    assert yard.wait_for("dask-worker", "cancelled")["request"]["runtime_s"] == 600


@pytest.mark.slow
def test_parsl(yard):
    assert python(yard, PARSL) == "42 16 RUNNING\n"
    until(lambda: [job["ended_at"] is not None for job in yard.jobs()] == [True])


def test_snakemake(yard):
    yard.reconfigure("slots = 16\n[projects.vision]")
    (yard.folder / "Snakefile").write_text(SNAKEFILE)
    yard.out(f"$CLIENTS/{SNAKEMAKE}")
    assert yard.out("cat a.txt") == "a vision 1\n"
    assert [job["state"] for job in yard.jobs()] == ["succeeded"]


@pytest.mark.slow
def test_snakemake_learns_of_a_failure(yard):
    (yard.folder / "Snakefile").write_text(SNAKEFILE)
    result = yard.sh(f"$CLIENTS/{SNAKEMAKE} never")
    assert result.returncode == 1
    assert "SLURM status is: 'FAILED'" in result.stderr


def test_the_commands_that_nextflow_runs(yard):
    (yard.folder / ".command.run").write_text(NEXTFLOW)
    assert yard.out("sbatch .command.run") == "Submitted batch job 1\n"
    poll = "for last in \"-u $(id -un)\" --only-job-state; do squeue --noheader -o '%i %t' -t all $last; done"
    until(lambda: yard.out(poll) == "1_0 CD\n1_1 CD\n" * 2)
    assert yard.out("cat task.*") == "0\n1\n"
