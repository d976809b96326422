"""usage: scontrol [-o] command

  show job [ID] | node [NODES] | partition [NAME] | config | hostnames [LIST] | hostlist NAMES
  hold | uhold | release | requeue | requeuehold | suspend | resume JOBS
  update JobId=ID TimeLimit=... | update NodeName=NODES State=DRAIN Reason=... | State=RESUME
  write batch_script ID [FILE] | ping | reconfigure

Example: scontrol update JobId=7 TimeLimit=+2:00:00
"""

import os
import sys
import time
from collections.abc import Iterable

from gpuyard.client.connection import Connection
from gpuyard.common.environment import ATTEMPT_VARIABLE
from gpuyard.common.json_types import Json
from gpuyard.common.text import printable
from gpuyard.dialects.slurm.getopt import UsageError, table
from gpuyard.dialects.slurm.hostlists import compress, expand, in_order
from gpuyard.dialects.slurm.submission import KILL_WAIT_S
from gpuyard.jobs.task_ranges import MAX_TASKS
from gpuyard.slurm.command import SLURM_VERSION, print_error, read_options, run
from gpuyard.slurm.details import Lines, job_lines, node_lines, partition_lines
from gpuyard.slurm.records import MIN_JOB_AGE_S, UNKNOWN_JOB, Listing, parse_job_ids, shown_id
from gpuyard.slurm.reservations import NO_RESERVATIONS, reservation_lines

_OPTIONS = table("all,a clusters|cluster,M= details,d help,h hide local oneliner,o quiet,Q")
_ACTIONS = ("hold", "uhold", "release", "requeue", "requeuehold", "suspend", "resume")
_COMMANDS = ("show", "update", "write", "ping", "reconfigure", "version", *_ACTIONS)
_ENTITIES = (
    "jobs",
    "jobid",
    "nodes",
    "partitions",
    "config",
    "hostnames",
    "hostlist",
    "hostlistsorted",
    "reservations",
)


def main() -> int:
    return run("scontrol", _scontrol, __doc__)


def _scontrol(words: list[str]) -> int:
    given, others = read_options(words, _OPTIONS)
    command, arguments = _keyword(others, _COMMANDS), others[1:]
    server = Connection.from_environment()
    match command:
        case "show":
            # `show job=7` is `show job 7`.
            words = [*arguments[0].split("=", 1), *arguments[1:]] if arguments else []
            return _show(server, _keyword(words, _ENTITIES), ",".join(words[1:]), "oneliner" in given)
        case "update":
            from gpuyard.slurm.updates import update

            update(server, arguments)
        case "write":
            _write_script(server, arguments)
        case "ping":
            server.request("GET", "/v1/server")
            host = server.remote.headers["Host"] if server.remote else os.uname().nodename
            print(f"Slurmctld(primary) at {host} is UP")
        case "reconfigure":
            server.request("POST", "/v1/server/reload")
        case "version":
            print(f"slurm {SLURM_VERSION}")
        case _:
            return _act(server, command, arguments)
    return 0


def _keyword(words: list[str], known: tuple[str, ...]) -> str:
    """The first word may be shortened, to no fewer than two letters."""
    word = words[0].lower() if words else ""
    if (
        found := [word]
        if word in known
        else [each for each in known if len(word) > 1 and each.startswith(word)]
    ):
        return found[0]
    raise UsageError(f"invalid keyword: {word[:100] or 'none was given'}; use one of {', '.join(known)}", 1)


def _show(server: Connection, entity: str, names: str, on_one_line: bool) -> int:
    if entity.startswith("host"):
        return _show_hosts(entity, names)
    if entity == "reservations":
        listed = server.request("GET", "/v1/reservations")["reservations"]
        shown = [reservation_lines(each) for each in listed if names in ("", str(each["id"]))]
        if names and not shown:
            print(f"Reservation {printable(names)} not found")
            return 1
        print(_paragraphs(shown, on_one_line) or f"{NO_RESERVATIONS}\n", end="")
    elif entity.startswith("job"):
        ids = [job for job, _ in parse_job_ids([names])]
        since = 0 if ids else time.time() - MIN_JOB_AGE_S
        records = Listing(server, ids, ended_since=since, files=True, starts=True).records()
        if ids and not records:
            raise UsageError(UNKNOWN_JOB, 1)
        print(_paragraphs(map(job_lines, records), on_one_line) or "No jobs in the system\n", end="")
    else:
        return _show_site(server.request("GET", "/v1/slurm/site"), entity, names, on_one_line)
    return 0


def _show_hosts(entity: str, names: str) -> int:
    names = names or os.environ.get("SLURM_JOB_NODELIST") or os.environ.get("SLURM_NODELIST", "")
    if not (hosts := expand(names)):
        raise UsageError("host list is empty; give one, such as gpu[01-04]", 1)
    print(
        "\n".join(hosts)
        if entity == "hostnames"
        else compress(hosts if entity == "hostlist" else in_order(hosts))
    )
    return 0


def _show_site(site: Json, entity: str, names: str, on_one_line: bool) -> int:
    if entity == "config":
        print("\n".join(f"{name:23} = {value}" for name, value in _settings(site).items()))
        return 0
    known = {node["name"]: node for node in site["nodes"]} if entity == "nodes" else site["partitions"]
    wanted = expand(names) or list(known)
    if missing := [name for name in wanted if name not in known]:
        print(f"{entity[:-1].title()} {printable(missing[0])} not found")
        return 1
    shown = (
        node_lines(known[name], site) if entity == "nodes" else partition_lines(name, site) for name in wanted
    )
    print(_paragraphs(shown, on_one_line), end="")
    return 0


def _settings(site: Json) -> Json:
    return {
        "AccountingStorageTRES": "cpu,mem,node,billing,gres/gpu",
        "ClusterName": site["cluster"],
        "GresTypes": "gpu",
        "JobRequeue": 1,
        "KillWait": f"{KILL_WAIT_S} sec",
        "MaxArraySize": MAX_TASKS,
        "MaxJobCount": site["max_jobs"],
        "MinJobAge": f"{MIN_JOB_AGE_S} sec",
        "SelectType": "select/cons_tres",
        "SLURM_VERSION": SLURM_VERSION,
    }


def _paragraphs(records: Iterable[Lines], on_one_line: bool) -> str:
    def text(line: dict[str, object]) -> str:
        return printable(
            " ".join(f"{name}={'(null)' if value is None else value}" for name, value in line.items())
        )

    between, end = (" ", "\n") if on_one_line else ("\n   ", "\n\n")
    return "".join(between.join(map(text, filter(None, lines))) + end for lines in records)


def _act(server: Connection, command: str, words: list[str]) -> int:
    jobs = _jobs(server, words)
    if command.startswith("requeue") and ATTEMPT_VARIABLE in os.environ:
        import signal  # It is slow to import.

        # A job that requeues itself gets SIGTERM before the answer comes, and checks this command's status.
        signal.signal(signal.SIGTERM, signal.SIG_IGN)
    if command != "requeuehold":
        action, hold = ("hold", "user") if command == "uhold" else (command, None)
        results = server.act(action, jobs, hold=hold) if jobs else []
    else:
        # Only a job that is sure to be requeued is held, and it is held before it can start again.
        records = Listing(server, jobs).records() if jobs else []
        server.act(
            "hold",
            [job for each in records if each.hosts and each.job["rerunnable"] for job in each.selectors],
        )
        results = server.act("requeue", jobs) if jobs else []
    for each in (result for result in results if "error" in result):
        job = shown_id(each["selector"])
        remedy = f"; if it has ended, `gpuyard rerun {job}` queues it anew" if command == "requeue" else ""
        print_error("scontrol", each["error"] if each["job"] else f"{UNKNOWN_JOB} for job {job}{remedy}")
    return int(any("error" in result for result in results))


def _jobs(server: Connection, words: list[str]) -> list[str]:
    if not words:
        raise UsageError("too few arguments; name the jobs", 1)
    jobs = []
    for key, _, value in (word.rpartition("=") for word in words):
        if key.lower() in ("name", "jobname") and value:
            jobs += [str(job["id"]) for job in Listing(server, owners="$user", names=value).jobs]
        else:
            jobs += [job for job, _ in parse_job_ids([value])]
    return jobs


def _write_script(server: Connection, words: list[str]) -> None:
    if len(words) not in (2, 3) or words[0].lower() != "batch_script":
        raise UsageError("it can only write a job's script: write batch_script ID [FILE]", 1)
    jobs = Listing(server, [job for job, _ in parse_job_ids(words[1:2])] or ["0"]).jobs
    details = server.request("GET", f"/v1/jobs/details?job={jobs[0]['id']}")["jobs"] if jobs else []
    if not details or not (script := (details[0]["launch"] or {}).get("script")):
        raise UsageError(f"job {words[1]} is not a pending or running job of yours that has a script", 1)
    path = words[2] if len(words) > 2 else f"slurm-{jobs[0]['id']}.sh"
    if path == "-":
        sys.stdout.buffer.write(os.fsencode(script))
        return
    with open(os.open(path, os.O_WRONLY | os.O_CREAT | os.O_TRUNC, 0o600), "wb") as file:
        file.write(os.fsencode(script))
    print(f"batch script for job {jobs[0]['id']} written to {path}")
