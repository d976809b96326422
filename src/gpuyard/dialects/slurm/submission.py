"""Turning a job's options into what it asks of the queue."""

from __future__ import annotations

from gpuyard.common import lazy_re as re
from gpuyard.common.json_types import Json
from gpuyard.dialects.slurm.dependencies import parse_dependencies
from gpuyard.dialects.slurm.getopt import UsageError
from gpuyard.dialects.slurm.gres import Resource, parse_gpus, parse_resources
from gpuyard.dialects.slurm.hostlists import expand
from gpuyard.dialects.slurm.layout import host_counts, resource_fields
from gpuyard.dialects.slurm.options import Options
from gpuyard.dialects.slurm.request import SlurmRequest
from gpuyard.jobs.names import ADDRESS, MAX_NAME_LENGTH

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable

KILL_WAIT_S = 30
"""The time from SIGTERM to SIGKILL."""
_LOWEST_PRIORITY, _HIGHEST_PRIORITY = -1023, 1024
_MEMORY_FIELDS = ("mem_mib", "mem_per_cpu_mib", "mem_per_gpu_mib")
_FIELDS = {
    "job-name": "name",
    "account": "project",
    "time": "runtime_s",
    "begin": "not_before",
    "hold": "hold",
    "signal": "warning",
    "mail-type": "notices",
}
_REQUEST_FIELDS = {
    **{
        name: name.replace("-", "_")
        for name in ("ntasks", "ntasks-per-node", "ntasks-per-gpu", "cpus-per-task", "cpus-per-gpu")
    },
    **{name: name for name in ("overcommit", "gres", "licenses", "qos", "clusters", "dependency")},
    **{name: name for name in ("comment", "wckey")},
    **{name: f"{name.replace('-', '_')}_mib" for name in ("mem", "mem-per-cpu", "mem-per-gpu", "tmp")},
    "mincpus": "min_cpus",
}


def option_fields(options: Options) -> Json:
    """The fields of a submission that say what the job is to get. It may add to `options.warnings`."""
    values = options.values
    hosts = read_hosts(values.get("nodelist", ""), values.get("nodefile"))
    request = _request(options, len(hosts))
    fields: Json = {
        "kind": "slurm",
        "grace_s": KILL_WAIT_S,
        **resource_fields(request, _fewest_hosts(request)),
        **{field: values[name] for name, field in _FIELDS.items() if name in values},
        **parse_dependencies(values.get("dependency", "")),
        "queues": split_list(values.get("partition", "")),
        "hosts": hosts,
        "excluded_hosts": read_hosts(values.get("exclude", "")),
        "exclusive": "exclusive" in values,
        "notice_to": _addresses(options),
        "priority": priority_of(values),
    }
    if len(fields.get("name", "")) > MAX_NAME_LENGTH:
        options.warnings.append(f"the job's name is cut to {MAX_NAME_LENGTH} characters")
        fields["name"] = fields["name"][:MAX_NAME_LENGTH]
    if "array" in values:
        fields["tasks"], fields["max_running"] = values["array"]
    _check_hosts(values, request, len(hosts))
    if values.get("kill-on-invalid-dep") == "no":
        options.warnings.append(
            "--kill-on-invalid-dep=no has no effect: a job that can never start is cancelled"
        )
    if request.gpus and request.gpus % fields["nodes"]:
        options.warnings.append(f"every host gets the same, so the job has {fields['gpus']} GPUs on each")
    return {field: value for field, value in fields.items() if value} | {"slurm": request.given()}


def changed_fields(options: Options, asked: Json) -> Json:
    """The fields to replace in a job whose options are `asked`. An empty value removes a setting."""
    values = options.values
    fields = {field: values[name] for name, field in _FIELDS.items() if name in values}
    fields |= {"project": None} if fields.get("project") == "" else {}
    lists: dict[str, tuple[str, Callable[[str], list[str]]]] = {
        "partition": ("queues", split_list),
        "mail-user": ("notice_to", split_list),
    }
    lists |= {"nodelist": ("hosts", read_hosts), "exclude": ("excluded_hosts", read_hosts)}
    fields |= {field: read(values[name]) for name, (field, read) in lists.items() if name in values}
    fields |= {"priority": priority_of(values)} if values.keys() & {"nice", "priority"} else {}
    changes = {field: values[name] for name, field in _REQUEST_FIELDS.items() if name in values}
    changes |= {"constraint": values["constraint"]} if "constraint" in values else {}
    if "nodes" in values:
        changes["nodes"], changes["max_nodes"] = values["nodes"]
    if "gres" in values:
        changes |= {name: _gpu_fields(values)[name] for name in ("gpus_per_node", "gpu_type")}
    if changes.keys() & _MEMORY_FIELDS:
        changes = dict.fromkeys(_MEMORY_FIELDS) | changes
    if not changes:
        return fields
    if asked.get("kind") != "slurm" and changes.keys() - {"comment", "dependency", "wckey"}:
        raise UsageError("the job was not submitted in Slurm's terms; change its resources with qalter", 1)
    request = SlurmRequest(
        **{name: value for name, value in (asked.get("slurm", {}) | changes).items() if value != ""}
    )
    if changes.keys() - {"comment", "dependency", "wckey", "qos", "constraint", "licenses"}:
        fields |= resource_fields(request, _fewest_hosts(request))
    return fields | {"slurm": request.given()}


def priority_of(values: Json) -> int:
    nice = 100 if values.get("nice") is True else values.get("nice", 0)
    return int(max(_LOWEST_PRIORITY, min(_HIGHEST_PRIORITY, values.get("priority", 0) - nice)))


def split_list(text: str) -> list[str]:
    return [word.strip() for word in text.split(",") if word.strip()]


def _addresses(options: Options) -> list[str]:
    """Published scripts often hold a placeholder such as `<your email>`, which should not stop the job."""
    given = split_list(options.values.get("mail-user", "")) if options.values.get("mail-type") else []
    if wrong := [each for each in given if not re.fullmatch(ADDRESS, each)]:
        options.warnings.append(f"--mail-user={wrong[0][:100]} is not an address, and gets no notices")
    return [each for each in given if each not in wrong]


def _request(options: Options, listed_hosts: int) -> SlurmRequest:
    values = options.values
    fields = {field: values[name] for name, field in _REQUEST_FIELDS.items() if values.get(name, "") != ""}
    fields |= _gpu_fields(values)
    if constraints := [values[name] for name in ("constraint", "batch") if values.get(name)]:
        fields["constraint"] = "({})&({})".format(*constraints) if len(constraints) > 1 else constraints[0]
    for name in ("mem_per_cpu_mib", "mem_per_gpu_mib"):
        if fields.get(name) == 0:
            fields |= {name: None, "mem_mib": 0}
    least, most = values.get("nodes", (None, None))
    if (tasks := fields.get("ntasks")) and least and tasks < least:
        options.warnings.append(f"can't run {tasks} processes on {least} nodes, setting nnodes to {tasks}")
        least = most = tasks
    if listed_hosts and not least:
        least = most = min(listed_hosts, tasks or listed_hosts)
    request = SlurmRequest(**fields, nodes=least, max_nodes=most if most != least else None)
    has_gpus = request.gpus or request.gpus_per_node or request.gpus_per_task
    if not (has_gpus or (request.ntasks_per_gpu and request.ntasks)):
        for name in ("cpus-per-gpu", "mem-per-gpu", "ntasks-per-gpu"):
            if values.get(name):
                raise UsageError(f"--{name} needs GPUs; ask for them with --gpus or --gres=gpu:N", 1)
    if request.ntasks_per_gpu and request.gpus_per_task:
        raise UsageError("--ntasks-per-gpu and --gpus-per-task are mutually exclusive; keep one", 1)
    if "ntasks-per-socket" in values and not (request.ntasks or request.ntasks_per_node):
        raise UsageError("--ntasks-per-socket gives no number of tasks here; add --ntasks-per-node", 1)
    return request


def _fewest_hosts(request: SlurmRequest) -> int:
    if not (counts := host_counts(request)):
        raise UsageError(
            "Requested node configuration is not available: the numbers of nodes, tasks and GPUs disagree; "
            "each node needs a task, and one of the GPUs of --gpus",
            1,
        )
    return counts[0]


def _gpu_fields(values: Json) -> Json:
    asked: dict[str, list[Resource]] = {
        name.replace("-", "_"): parse_gpus(values[name]) if values.get(name) else []
        for name in ("gpus", "gpus-per-node", "gpus-per-task")
    }
    fields: Json = {}
    for each in parse_resources(values.get("tres-per-task", "")):
        if each.name == "cpu":
            fields["cpus_per_task"] = each.amount
        elif each.name == "gpu":
            asked["gpus_per_task"].append(each)
        else:
            raise UsageError(f"--tres-per-task takes cpu and gres/gpu; ask for {each.name} with --gres", 1)
    # As in Slurm, --gres wins where both are given.
    in_gres = [each for each in parse_resources(values.get("gres", "")) if each.name == "gpu"]
    asked["gpus_per_node"] = in_gres or asked["gpus_per_node"]
    gpus = [each for group in asked.values() for each in group if each.amount]
    if len(types := {each.type for each in gpus if each.type}) > 1:
        raise UsageError("a job has one type of GPU; name one, or alternatives as in -C 'a100|h100'", 1)
    counts = {field: max((each.amount for each in group), default=0) for field, group in asked.items()}
    return (
        fields
        | {field: count or None for field, count in counts.items()}
        | {"gpu_type": min(types, default=None)}
    )


def read_hosts(text: str, path: str | None = None) -> list[str]:
    """Read a list of hosts, which is in a file if it has a slash."""
    if path := path or (text if "/" in text else None):
        try:
            with open(path, encoding="utf-8-sig", errors="replace") as file:
                text = ",".join(line.partition("#")[0] for line in file.read(1 << 20).splitlines())
        except OSError as error:
            raise UsageError(f"can't read the list of hosts in {path}: {error.strerror}", 1) from error
    return list(dict.fromkeys(expand(text))) if text else []


def _check_hosts(values: Json, request: SlurmRequest, listed_hosts: int) -> None:
    counts = host_counts(request)
    if 0 < listed_hosts < counts[0]:
        raise UsageError(f"--nodelist must name all of the job's {counts[0]} nodes; name more, or none", 1)
    for name, why in (("contiguous", "hosts have no order"), ("no-kill", "a job ends when it loses a host")):
        if values.get(name) and counts[-1] > 1:
            raise UsageError(f"--{name} is not supported over several nodes: {why}; remove it", 1)
