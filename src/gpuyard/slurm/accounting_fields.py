"""The fields of sacct, for a job's own line and for that of its batch script."""

from collections.abc import Callable
from typing import NamedTuple

from gpuyard.dialects.slurm.moments import format_moment
from gpuyard.dialects.slurm.values import format_memory, format_time
from gpuyard.slurm.records import Record, joined

Value = Callable[[Record], object]
NEED_FILES = frozenset({"WorkDir", "StdIn", "StdOut", "StdErr"})
_STOPPED = ("CANCELLED", "TIMEOUT", "PREEMPTED", "REQUEUED", "NODE_FAIL")


class Field(NamedTuple):
    width: int
    of_job: Value | None
    of_script: Value | None = None


def state_of(record: Record) -> str:
    """Accounting knows no passing states. A job that is being cancelled counts as cancelled at once."""
    if record.state == "COMPLETING":
        return "CANCELLED" if record.row["is_cancelled"] else "RUNNING"
    return "RUNNING" if record.state == "CONFIGURING" else record.state


def _script_state(record: Record) -> str:
    if record.state in _STOPPED:
        return (
            "CANCELLED"
            if record.row.get("signal")
            else "FAILED"
            if record.row.get("exit_status")
            else "COMPLETED"
        )
    return "CANCELLED" if record.state == "FAILED" and record.row.get("signal") else state_of(record)


def _both(width: int, value: Value) -> Field:
    return Field(width, value, value)


def _used(width: int, value: Callable[[dict[str, float]], object]) -> Field:
    """What was measured goes in the script's line, and in the job's only if it has no script."""

    def of_script(record: Record) -> object:
        return value(record.row["usage"]) if record.row.get("usage") else None

    return Field(width, lambda record: None if record.request.is_batch else of_script(record), of_script)


def _cpu_time(*kinds: str) -> Field:
    def value(record: Record) -> str:
        seconds = sum(record.row.get("usage", {}).get(kind, 0) for kind in kinds)
        whole = format_time(seconds, padded=True)
        return f"{whole[3:]}.{int(seconds % 1 * 1000):03}" if 0 < seconds < 3600 else whole

    return _both(10, value)


def _time_limit(record: Record) -> str:
    return format_time(record.job["runtime_s"], padded=True)


def _start(record: Record) -> str:
    return format_moment(record.started_at, "None" if record.state == "CANCELLED" else "Unknown")


def _script_cpus(record: Record) -> int:
    cpus: int = record.row["hosts"][0][1]
    return cpus


def _script_tres(record: Record) -> str:
    _, cpus, gpus = record.row["hosts"][0]
    memory_mib = max(record.job["memory_mib"], record.job["slot_memory_mib"] * cpus)
    amounts = {"cpu": cpus, "gres/gpu": gpus, "mem": memory_mib and format_memory(memory_mib), "node": 1}
    return joined((name, amount) for name, amount in amounts.items() if amount)


# An abbreviation stands for the first field that begins with it.
FIELDS = {
    "Account": _both(10, lambda each: each.job["project"]),
    "AllocCPUS": Field(10, lambda each: each.cpus, _script_cpus),
    "AllocNodes": Field(10, lambda each: len(each.hosts), lambda _: 1),
    "AllocTRES": Field(
        10, lambda each: joined(sorted(each.tres().items())) if each.hosts else "", _script_tres
    ),
    "Cluster": _both(10, lambda each: each.listing.cluster),
    "Comment": Field(14, lambda each: each.request.comment),
    "Constraints": Field(19, lambda each: each.request.constraint),
    "CPUTime": _both(10, lambda each: format_time(each.elapsed_s * each.cpus, padded=True)),
    "CPUTimeRAW": _both(10, lambda each: each.elapsed_s * each.cpus),
    "DerivedExitCode": Field(15, lambda _: "0:0"),
    "Elapsed": _both(10, lambda each: format_time(each.elapsed_s, padded=True)),
    "ElapsedRaw": _both(10, lambda each: each.elapsed_s),
    "Eligible": Field(19, lambda each: format_moment(each.eligible), _start),
    "End": _both(19, lambda each: format_moment(each.ended_at)),
    "ExitCode": Field(
        8, lambda each: "0:0" if each.state in _STOPPED else each.exit_code, lambda each: each.exit_code
    ),
    "GID": Field(6, lambda each: each.job.get("gid")),
    "Group": Field(9, lambda each: each.job.get("group")),
    "JobID": Field(-12, lambda each: each.label, lambda each: f"{each.label}.batch"),
    "JobIDRaw": Field(-12, lambda each: each.row["id"], lambda each: f"{each.row['id']}.batch"),
    "JobName": Field(10, lambda each: each.job["name"], lambda _: "batch"),
    "MaxRSS": _used(10, lambda usage: f"{usage['maxrss']:.0f}K" if "maxrss" in usage else None),
    "NCPUS": Field(10, lambda each: each.cpus, _script_cpus),
    "NNodes": Field(8, lambda each: each.nodes, lambda _: 1),
    "NodeList": Field(15, lambda each: each.node_list or "None assigned", lambda each: each.hosts[0]),
    "NTasks": Field(8, None, lambda _: 1),
    "Partition": Field(10, lambda each: each.job["queue"]),
    "Priority": Field(10, lambda each: each.priority),
    "QOS": Field(10, lambda each: each.qos),
    "Reason": Field(22, lambda each: "None" if each.hosts else each.row["reason"]),
    "ReqCPUS": Field(8, lambda each: each.job["slots"], _script_cpus),
    "ReqMem": Field(10, lambda each: each.tres(as_granted=False).get("mem", 0)),
    "ReqNodes": Field(8, lambda each: each.job["nodes"], lambda _: 1),
    "ReqTRES": Field(10, lambda each: joined(sorted(each.tres(as_granted=False).items()))),
    "Restarts": Field(8, lambda each: each.row.get("restarts", 0)),
    "Start": _both(19, _start),
    "State": Field(10, state_of, _script_state),
    "StdErr": Field(20, lambda each: each.output("stderr")),
    "StdIn": Field(20, lambda each: each.job.get("input")),
    "StdOut": Field(20, lambda each: each.output("stdout")),
    "Submit": Field(19, lambda each: format_moment(each.job["submitted_at"]), _start),
    "SystemCPU": _cpu_time("stime"),
    "Timelimit": Field(10, _time_limit),
    "TimelimitRaw": Field(
        12, lambda each: -(-each.job["runtime_s"] // 60) if each.job["runtime_s"] else "UNLIMITED"
    ),
    "TotalCPU": _cpu_time("utime", "stime"),
    "UID": Field(6, lambda each: each.job.get("uid")),
    "User": Field(9, lambda each: each.job["owner"]),
    "UserCPU": _cpu_time("utime"),
    "WCKey": Field(10, lambda each: each.request.wckey),
    "WorkDir": Field(20, lambda each: each.job.get("folder")),
    "AdminComment": Field(14, lambda each: each.row.get("fault")),
}
# These are not measured or not kept. They stay empty, as at a site that gathers none.
_EMPTY = """
    AveCPU AveCPUFreq AveDiskRead AveDiskWrite AvePages AveRSS AveVMSize ConsumedEnergy
    ConsumedEnergyRaw Flags MaxDiskRead MaxDiskWrite MaxPages MaxRSSNode MaxRSSTask MaxVMSize MaxVMSizeNode
    MinCPU Planned Reservation Reserved SubmitLine Suspended TRESUsageInAve TRESUsageInMax TRESUsageInTot
"""
FIELDS |= {name: Field(max(10, len(name)), None) for name in _EMPTY.split()}
