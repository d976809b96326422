"""usage: sbatch [options] [script [arguments]]

Queues a script; without one, that on standard input. Its #SBATCH lines take the same options.

  -J name  -o path  -e path  -i path  -D folder  --open-mode=append  --export=ALL|NONE|A=b,C  --wrap=command
  -N nodes  -n tasks  --ntasks-per-node=N  -c cpus  --cpus-per-gpu=N  --exclusive  -w hosts  -x hosts
  --gres=gpu[:type]:N  -G [type:]N  --gpus-per-node=N  --gpus-per-task=N  --ntasks-per-gpu=N
  --mem=16G  --mem-per-cpu=4G  --mem-per-gpu=32G  -t time  --signal=[B:]USR1@seconds  --[no-]requeue
  -p partition  -A account  -q qos  -C constraint  -L licenses  --nice=N  --comment=text
  -a 0-99%4  -d afterok:ID  --begin=time  -H  --mail-type=END,FAIL  --mail-user=address
  --parsable  -W  --test-only  -Q

Example: sbatch --gres=gpu:a100:2 --time=4:00:00 train.sh
"""

import sys

from gpuyard.client.connection import Connection
from gpuyard.client.http import ServerGoneError, UnknownOutcomeError
from gpuyard.client.scripts import read_script_file
from gpuyard.client.slurm import batch_job, script_options
from gpuyard.common.errors import GpuyardError
from gpuyard.common.garbage import exit_at_once
from gpuyard.common.json_types import Json
from gpuyard.dialects.slurm.getopt import UsageError
from gpuyard.dialects.slurm.options import Options
from gpuyard.slurm.command import check_help, print_error, run, warn


def main() -> int:
    exit_at_once(run("sbatch", _sbatch, __doc__))


def _sbatch(words: list[str]) -> int:
    options, body = _read(words)
    values, server = options.values, Connection.from_environment()
    warn("sbatch", *options.warnings)
    try:
        if "test-only" in values:
            return _test(server, body)
        job = server.submit(body)
    except (ServerGoneError, UnknownOutcomeError):
        raise
    except GpuyardError as error:
        print_error("sbatch", f"Batch job submission failed: {error}")
        return 1
    if "wait" in values:
        from gpuyard.jobs.folders import FETCH_NOTICE  # Its module is slow to import.

        job["warnings"] = [each for each in job["warnings"] if each != FETCH_NOTICE]
    warn("sbatch", *job["warnings"])
    if "quiet" not in values:
        print(job["id"] if "parsable" in values else f"Submitted batch job {job['id']}", flush=True)
    return _wait(server, job["id"]) if "wait" in values else 0


def _read(words: list[str]) -> tuple[Options, Json]:
    """Read the options and the script. The command line overrides SBATCH_ variables, and they the script."""
    first = Options()
    rest = first.read(words)
    check_help(first.values)
    path = rest[0] if rest else None
    if "wrap" not in first.values:
        script = _read_script(path)
    elif rest:
        raise UsageError("Script arguments not permitted with --wrap option; put the command in quotes", 1)
    else:
        script = f"#!/bin/sh\n{first.values['wrap']}\n"
    options = script_options("" if "wrap" in first.values else script)
    options.read(words)
    return options, batch_job(options, script, path, rest[1:])


def _read_script(path: str | None) -> str:
    try:
        script = read_script_file(path)
    except OSError as error:
        raise UsageError(f"Unable to open file {path}: {error.strerror}", 1) from error
    if not script.strip():
        raise UsageError("Batch script is empty! Give a script, or a command with --wrap", 1)
    if not script.startswith("#!"):
        raise UsageError(
            "This does not look like a batch script: its first line must name an interpreter, "
            "such as #!/bin/bash",
            1,
        )
    return script


def _test(server: Connection, body: Json) -> int:
    answer = server.request("POST", "/v1/jobs/check", body)
    warn("sbatch", *answer["warnings"])
    processors = answer["request"]["slots"]
    print(
        f"sbatch: Job could run using {processors} processors in partition {answer['queue']}", file=sys.stderr
    )
    return 0


def _wait(server: Connection, job_id: int) -> int:
    """Return the job's exit status, which for an array is the highest, and 1 after a signal."""
    from gpuyard.client.fetch import bring_back

    job = server.wait(job_id)
    bring_back(server, job)
    last_runs = {each["task"]: each for each in server.pages("/v1/accounting", "records", job=job_id)}
    statuses = [1 if each["signal"] else each["exit_status"] or 0 for each in last_runs.values()]
    if job["state"] != "succeeded" and not any(statuses):
        print_error("sbatch", f"job {job_id} did not complete: {job['reason'] or 'it was cancelled'}")
        return 1
    return max(statuses, default=0)
