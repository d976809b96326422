"""usage: srun [options] program [arguments]

Runs a program as one or more tasks. Inside a job they are a step of that job. Elsewhere srun first queues
a job for them, and takes the options of sbatch for it.

  -n tasks  -N nodes  --ntasks-per-node=N  -c cpus  -w hosts  -x hosts  -r first  -m block|cyclic|plane=N
  --gres=gpu:N|none  -G N  --gpus-per-node=N  --gpus-per-task=N  --ntasks-per-gpu=N  --gpu-bind=how
  --exact  --exclusive  --overlap  -O  --jobid=ID  -I[seconds]  -t time  -K  -W seconds  --multi-prog
  -l  -u  -i input  -o output  -e output  --open-mode=append  --pty  -D folder  --export=ALL|NONE|A=b,C

Example: srun --gres=gpu:1 --pty bash
"""

import os
import sys

from gpuyard.client.connection import Connection
from gpuyard.client.slurm import job_fields
from gpuyard.common.errors import GpuyardError, NotFoundError
from gpuyard.common.text import is_number
from gpuyard.dialects.slurm.getopt import UsageError
from gpuyard.dialects.slurm.options import Options
from gpuyard.slurm.command import check_help, print_error, run, warn
from gpuyard.slurm.steps.allocation import Allocation
from gpuyard.slurm.steps.held_job import HeldJob, Interrupted, raise_on_signals
from gpuyard.slurm.steps.options import check_inside_job, left_for_step, read_options
from gpuyard.slurm.steps.reports import inform
from gpuyard.slurm.steps.step import run_step


def main() -> int:
    return run("srun", _srun, __doc__)


def _srun(words: list[str]) -> int:
    options, command = read_options(words, os.environ, is_new_job=False)
    check_help(options.values)
    if options.values.get("mpi") == "list":
        print("MPI plugin types are...\n\tnone")
        return 0
    if not command:
        print("srun: fatal: No command given to execute.", file=sys.stderr)
        return 1
    job_id = options.values.get("jobid") or os.environ.get("SLURM_JOB_ID") or os.environ.get("SLURM_JOBID")
    raise_on_signals()
    try:
        if job_id:
            return _in_job(job_id, options, command)
        return _in_new_job(*read_options(words, os.environ, is_new_job=True))
    except Interrupted as interrupted:
        return 128 + interrupted.number


def _in_job(job_id: str, options: Options, command: list[str]) -> int:
    if not is_number(job_id, 15):
        raise UsageError(f'Invalid job id "{job_id[:40]}"; give the number in the job\'s SLURM_JOB_ID', 1)
    check_inside_job(options)
    warn("srun", *options.warnings)
    try:
        allocation = Allocation(Connection.from_environment(), int(job_id))
    except NotFoundError:
        return _no_such_job(
            f"Unable to confirm allocation for job {job_id}: Invalid job id specified", job_id
        )
    while allocation.view["state"] == "starting":
        allocation.refresh(wait_s=float("inf"))
    if allocation.view["state"] == "ended":
        return _no_such_job(f"Slurm job {job_id} has expired", job_id)
    return run_step(allocation, options.values, command, is_own_job=False)


def _no_such_job(problem: str, job_id: str) -> int:
    print_error("srun", problem)
    print(f"srun: Check SLURM_JOB_ID environment variable. Expired or invalid job {job_id}", file=sys.stderr)
    return 1


def _in_new_job(options: Options, command: list[str]) -> int:
    values = options.values
    fields = {"name": os.path.basename(command[0]) or "srun", **job_fields(options)}
    warn("srun", *options.warnings)
    # When the job is told to end, it must last until srun has the tasks' output and statuses.
    with HeldJob("srun", Connection.from_environment(), fields, values, outlasts_signals=True) as job:
        allocation = job.await_start()
        try:
            status = run_step(allocation, left_for_step(values), command, is_own_job=True)
        except GpuyardError as error:
            # A job that has failed by itself has the better explanation.
            reason = job.release(1)["reason"]
            raise GpuyardError(
                f"job {allocation.id} has ended: {reason}" if reason else str(error)
            ) from error
        ended = job.release(status)
    if ended["reason"] and ended["state"] != "succeeded":
        inform("srun", values, f"job {ended['id']} {ended['state']}: {ended['reason']}")
    # A job that was cancelled has not succeeded, even if its tasks have ended with 0.
    return status or int(ended["state"] != "succeeded")
