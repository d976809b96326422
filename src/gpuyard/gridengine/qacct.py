"""usage: qacct [options]

Reports on jobs that have ended.

  -j [job|name|pattern]  -t tasks                      a record for each run of a task
  -o [owner]  -P [project]  -q [queue]  -h [host]      totals by these, or only of those named
  -g [group]  -pe [name]  -A account
  -d days  -b time  -e time                            only jobs that started then

Example: qacct -j 7
"""

import signal
import time
from collections.abc import Callable, Iterable
from fnmatch import fnmatchcase
from functools import cache

from gpuyard.client.connection import Connection
from gpuyard.common.errors import GpuyardError
from gpuyard.common.json_types import Json
from gpuyard.common.text import is_number, printable
from gpuyard.common.units import format_size
from gpuyard.dialects.gridengine.options import UsageError, date_time
from gpuyard.gridengine.command import OPTIONAL, read_flags, run
from gpuyard.gridengine.details import RULE, identity
from gpuyard.gridengine.requests import category
from gpuyard.jobs.task_ranges import parse_range

_LIMIT = "37  : qmaster enforced h_rt, h_cpu, or h_vmem limit"
_KILLED = "100 : assumedly after job"
_FAILED = {
    "runtime": _LIMIT,
    "memory": _LIMIT,
    "folder": "28  : changing into working directory",
    "files": "26  : opening input/output file",
    "lost": "19  : before writing exit_status",
    "unstarted": "1   : assumedly before job",
    "preempted": "25  : rescheduling",
    "hardware": "25  : hardware fault",
    "rerun": "25  : rescheduling",
    "error": "30  : application error returned",
}
_COUNTERS = (
    "minflt",
    "majflt",
    "nswap",
    "inblock",
    "oublock",
    "msgsnd",
    "msgrcv",
    "nsignals",
    "nvcsw",
    "nivcsw",
)
_TOTALS = {
    "WALLCLOCK": 13,
    "UTIME": 13,
    "STIME": 13,
    "CPU": 13,
    "MEMORY": 18,
    "IO": 18,
    "IOW": 18,
    "GPU_HOURS": 13,
}
_identity = cache(identity)
_GROUPS: dict[str, tuple[str, Callable[[Json], str]]] = {
    "-h": ("HOST", lambda record: record["hosts"][0]),
    "-q": ("CLUSTER QUEUE", lambda record: record["queue"]),
    "-g": ("GROUP", lambda record: _identity(record["owner"])["group"] or "NONE"),
    "-o": ("OWNER", lambda record: record["owner"]),
    "-P": ("PROJECT", lambda record: record["project"] or "NONE"),
    "-pe": ("PE", lambda record: record["asked"].get("pe", "NONE")),
    "-A": ("ACCOUNT", lambda record: record["asked"].get("account", "sge")),
}


def main() -> int:
    return run(_qacct, __doc__)


def _qacct(words: list[str]) -> int:
    arity = dict.fromkeys(("-j", *_GROUPS), OPTIONAL) | dict.fromkeys(("-t", "-d", "-b", "-e"), 1)
    flags, others = read_flags(words, arity)
    if others or not flags.get("-d", "0").isdecimal():
        raise UsageError(f'invalid option argument "{others[0] if others else flags["-d"]}"', 1)
    begin = date_time(flags["-b"]) if "-b" in flags else 0
    begin = max(0, begin, time.time() - min(int(flags["-d"]), 1 << 20) * 86400 if "-d" in flags else 0)
    end = date_time(flags["-e"]) if "-e" in flags else float("inf")
    wanted = flags.get("-j", "")
    number, _, tasks = wanted.partition(".")
    job = int(number) if is_number(number, 18) else None
    chosen = parse_range(flags.get("-t") or tasks) if "-t" in flags or (job and tasks) else None
    name = wanted if job is None else ""
    filters = {"job": job, "since": begin, "name": _literal(name), "owner": _literal(flags.get("-o", ""))}
    records = (
        record
        for record in Connection.from_environment().pages("/v1/accounting", "records", **filters)
        if begin <= record["started_at"] <= end
        and fnmatchcase(record["name"], name or "*")
        and (chosen is None or record["task"] in chosen)
        and all(
            fnmatchcase(value(record), flags.get(option) or "*") for option, (_, value) in _GROUPS.items()
        )
    )
    if "-j" not in flags:
        print(_totals(records, [group for option, group in _GROUPS.items() if option in flags]))
        return 0
    count = 0
    for record in records:
        print(_record(record))
        count += 1
    if wanted and not count:
        raise GpuyardError(f"job {'name' if job is None else 'id'} {wanted} not found")
    return 0


def _literal(pattern: str) -> str | None:
    """Return a pattern that has no wildcard, since the server can select by those itself."""
    return pattern if pattern and not set(pattern) & set("*?[") else None


def _record(record: Json) -> str:
    options, usage = record["asked"], record["usage"]
    user_s, system_s = usage.get("utime", 0), usage.get("stime", 0)
    failed = _FAILED.get(record["cause"]) or (_KILLED if record["signal"] else "0    ")
    killed_by = f" ({signal.strsignal(record['signal'])})" if record["signal"] else ""
    facts = {
        "qname": f"{record['queue']:20}",
        "hostname": f"{record['hosts'][0]:20}",
        "group": f"{_identity(record['owner'])['group'] or 'NONE':20}",
        "owner": f"{record['owner']:20}",
        "project": f"{record['project'] or 'NONE':20}",
        "department": f"{'defaultdepartment':20}",
        "jobname": f"{record['name']:20}",
        "jobnumber": f"{record['job']:<20}",
        "taskid": f"{record['task']:<20}" if record["array"] else "undefined",
        "account": f"{options.get('account', 'sge'):20}",
        "priority": f"{options.get('priority', 0):<20}",
        "qsub_time": time.ctime(record["submitted_at"]),
        "start_time": time.ctime(record["started_at"]),
        "end_time": time.ctime(record["ended_at"]),
        "granted_pe": f"{options.get('pe', 'NONE'):20}",
        "slots": f"{record['slots']:<20}",
        "failed": failed,
        "exit_status": f"{record['exit_status'] or 0:<20}{killed_by}",
        "ru_wallclock": f"{_wall_s(record):.0f}s",
        "ru_utime": f"{user_s:.3f}s",
        "ru_stime": f"{system_s:.3f}s",
        "ru_maxrss": _size(usage.get("maxrss", 0) * 1024),
        **dict.fromkeys(("ru_ixrss", "ru_ismrss", "ru_idrss", "ru_isrss"), _size(0)),
        **{f"ru_{name}": f"{usage.get(name, 0):<20.0f}" for name in _COUNTERS},
        "cpu": f"{user_s + system_s:.3f}s",
        "mem": "0.000Bs",
        "io": _size(_io_bytes(usage)),
        "iow": "0.000s",
        "maxvmem": _size(usage.get("maxrss", 0) * 1024),
        "arid": "undefined",
        "ar_sub_time": "undefined",
        "category": category(options),
    }
    if record["cause"] == "hardware":
        facts["reason"] = record["reason"]
    if record["gpus"]:
        facts["gpus"] = f"{record['gpus']:g}"
        facts["gpu_hours"] = f"{_gpu_hours(record):.6f}"
    return "\n".join([RULE, *(f"{key:12} {printable(value)}" for key, value in facts.items())])


def _size(count: float) -> str:
    return f"{format_size(count, 3)}B"


def _io_bytes(usage: Json) -> float:
    return float(usage.get("inblock", 0) + usage.get("oublock", 0)) * 512


def _wall_s(record: Json) -> float:
    return float(record["ended_at"] - record["started_at"])


def _gpu_hours(record: Json) -> float:
    return 0.0 if record["cause"] == "hardware" else float(record["gpus"] * _wall_s(record) / 3600)


def _totals(records: Iterable[Json], groups: list[tuple[str, Callable[[Json], str]]]) -> str:
    sums: dict[tuple[str, ...], list[float]] = {} if groups else {(): [0] * len(_TOTALS)}
    for record in records:
        usage, key = record["usage"], tuple(value(record) for _, value in groups)
        user_s, system_s = usage.get("utime", 0), usage.get("stime", 0)
        more = (
            _wall_s(record),
            user_s,
            system_s,
            user_s + system_s,
            0,
            _io_bytes(usage) / 2**30,
            0,
            _gpu_hours(record),
        )
        sums[key] = [old + new for old, new in zip(sums.get(key, [0] * len(more)), more, strict=True)]
    table = [[*(title for title, _ in groups), *_TOTALS]]
    table += [
        [*key, f"{wall:.0f}", *(f"{each:.3f}" for each in rest)]
        for key, (wall, *rest) in sorted(sums.items())
    ]
    forms = [f"<{max(len(row[at]) for row in table)}" for at in range(len(groups))]
    forms += [f">{width}" for width in _TOTALS.values()]
    head, *lines = (" ".join(map(format, row, forms)) for row in table)
    return "\n".join([*([] if groups else ["Total System Usage"]), head, "=" * len(head), *lines])
