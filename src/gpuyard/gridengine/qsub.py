"""usage: qsub [options] [script [arguments]]

Queues a script; without one, that on standard input.

  -N name  -cwd  -wd dir  -o path  -e path  -i path  -j y|n  -b y|n  -shell y|n  -S shell  -V  -v A=b,C
  -l name=value,...  -pe name n[-m]  -q queue  -P project  -A account  -p priority  -r y|n  -a time
  -t first-last[:step]  -tc n  -h  -hold_jid jobs  -hold_jid_ad jobs  -hold_jid_ok jobs  -xdv host:container
  -terse  -sync y|n  -now y|n  -notify  -w e|v|p  -verify  -clear  -C prefix  -@ file  -ac name=value
  -umask mask  -jc class  -soft  -hard  -m b|e|a|s  -M address  -hold_jid_ad_ok jobs  -hold_jid_fail jobs
  -signal USR1@seconds  -grace seconds  -requeue_at_limit y|n  -retries n

Example: qsub -cwd -l gpu=2,gpu_type=a100,h_rt=4:00:00 train.sh
"""

import os

from gpuyard.client.connection import Connection
from gpuyard.client.gridengine import (
    ONLY_FOR_QRSH,
    ScriptError,
    batch_job,
    check_script,
    default_options,
    read_directives,
    read_script,
    warnings_of,
)
from gpuyard.client.http import ServerGoneError, UnknownOutcomeError
from gpuyard.common.errors import GpuyardError, RefusedError
from gpuyard.common.garbage import exit_at_once
from gpuyard.common.json_types import Json
from gpuyard.common.text import printable
from gpuyard.dialects.gridengine.options import Options, UsageError
from gpuyard.gridengine.command import print_error, run, unreachable, warn
from gpuyard.jobs.names import program_name


def main() -> int:
    exit_at_once(run(_qsub, __doc__))


def _qsub(words: list[str]) -> int:
    try:
        options, body = _read(words)
    except UsageError as error:
        source = "Unable to read script file because of error" if isinstance(error, ScriptError) else "qsub"
        print_error(f"{source}: {error}")
        return error.status
    values = options.values
    if "-help" in values:
        print(__doc__.strip())
        return 0
    if "-shell" in values and "script" in body:
        options.warnings.append("-shell has no effect without -b y")
    warn(*warnings_of(options))
    try:
        if (status := verify_only(body, values)) is not None:
            return status
        server = Connection.from_environment()
        job = server.submit(body)
    except UnknownOutcomeError as error:
        print_error(f"qsub: {error}")
        return 1
    except GpuyardError as error:
        why = unreachable(error) if isinstance(error, ServerGoneError) else error
        print_error(f"Unable to run job: {why}\nExiting.")
        return 1
    try:
        return _announce(job, values) or (_wait(server, job) if values.get("-sync") else 0)
    except KeyboardInterrupt:
        if not values.get("-sync"):
            raise
        server.act("cancel", [job["id"]], signal="KILL")
        print_error(f"\nInterrupted! Job {job['id']} is deleted.")
        return 1


def _announce(job: Json, values: Json) -> int:
    if values.get("-sync"):
        from gpuyard.jobs.folders import FETCH_NOTICE  # Its module is slow to import.

        job["warnings"] = [each for each in job["warnings"] if each != FETCH_NOTICE]
    warn(*job["warnings"])
    label = f"{job['id']}.{job['array']}" if job["array"] else job["id"]
    sentence = f'Your {"job-array" if job["array"] else "job"} {label} ("{job["name"]}") has been submitted'
    print(label if "-terse" in values else sentence, flush=True)
    if values.get("-now"):
        print_error("Waiting for immediate job to be scheduled.\n")
        if job["ended_at"] and not job["started_at"]:
            print_error(f"Your qsub request could not be scheduled; try again later.\n{job['reason']}")
            return 1
        print_error(f"Your immediate job {job['id']} has been successfully scheduled.")
    return 0


def _read(words: list[str]) -> tuple[Options, Json]:
    """Read the options and the script. The command line overrides the script, and that the defaults."""
    first = default_options()
    rest = first.read(words)
    options, script = default_options(), None
    path = rest[0] if rest and rest[0] != "-" else None
    is_binary = bool(first.values.get("-b"))
    if "-help" in first.values:
        return first, {}
    if is_binary and not path:
        raise UsageError("command required for a binary job", 1)
    prefix = first.values.get("-C", "#$")
    if not is_binary:
        script = read_script(path)
        read_directives(options, script, prefix)
    options.read(words)
    options.refuse((*ONLY_FOR_QRSH, "-u"), "with qsub")
    body = {"stdout_path": "", "stderr_path": "", **batch_job(options)}
    if is_binary:
        use_shell = options.values.get("-shell", True) and "-noshell" not in options.values
        name = program_name(rest, use_shell)
        return options, {"name": name, **body, "command": rest, "use_shell": use_shell}
    body.setdefault("name", os.path.basename(path or "STDIN"))
    body |= {"command": rest[1:], "script": script, "script_file": path or "STDIN"}
    check_script(options, body, prefix)
    return options, body


def verify_only(body: Json, values: Json) -> int | None:
    """Carry out `-verify` or `-w v` and return the exit status, or return None if the job is to run."""
    if "-verify" in values:
        from gpuyard.gridengine.details import verification

        print(verification(body, values))
        return 0
    check_name(body["name"])
    if body.get("tasks", "").startswith("0-"):
        raise GpuyardError("job rejected: 0 is an invalid task id")
    if values.get("-w") in ("v", "p"):
        return _check(Connection.from_environment(), body, values["-w"])
    return None


def check_name(name: str) -> None:
    if name[:1].isdigit():
        raise GpuyardError(f'denied: "{name}" is not a valid object name (cannot start with a digit)')
    if ":" in name:
        raise GpuyardError("Colon (':') not allowed in objectname")
    if name.split() != [name]:
        raise GpuyardError(
            f'denied: "{printable(name)}" is not a valid object name (it must be one word); give one with -N'
        )


def _check(server: Connection, body: Json, mode: str) -> int:
    try:
        answer = server.request("POST", "/v1/jobs/check", body)
    except RefusedError as error:
        raise RefusedError(f"{error}\nverification: no suitable queues") from error
    warn(*answer["warnings"])
    if mode == "p":
        warn("-w p checks against an idle cluster, as -w v does")
    print("verification: found suitable queue(s)")
    return 0


def _wait(server: Connection, job: Json) -> int:
    import signal

    from gpuyard.client.fetch import bring_back

    signal.signal(signal.SIGTERM, signal.default_int_handler)
    job, statuses = server.wait(job["id"]), []
    bring_back(server, job)
    last_runs = {each["task"]: each for each in server.pages("/v1/accounting", "records", job=job["id"])}
    for record in last_runs.values():
        label, status = f"{job['id']}.{record['task']}" if job["array"] else job["id"], record["exit_status"]
        if record["cause"] == "hardware":
            print_error(f"Job {label} was ended by a {record['reason']}")
        elif record["signal"]:
            names = {each.value: each.name for each in signal.Signals}
            print_error(
                f"Job {label} exited because of signal {names.get(record['signal'], record['signal'])}"
            )
        elif status is None:
            print_error(f"Unable to run job {label}: {record['reason']}")
        else:
            (print_error if status else print)(f"Job {label} exited with exit code {status}.")
        statuses.append(1 if record["signal"] or status is None else status)
    if job["state"] != "succeeded" and (not any(statuses) or job["tasks"]["error"]):
        print_error(f"Unable to run job {job['id']}: {job['reason'] or 'it was deleted'}")
    return int(next(filter(None, statuses), job["state"] != "succeeded"))
