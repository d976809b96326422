"""How a request's tasks, CPUs, GPUs and memory are shared among its hosts. Every host gets the same."""

from __future__ import annotations

from itertools import groupby

from gpuyard.common import lazy_re as re
from gpuyard.common.json_types import Json
from gpuyard.dialects.slurm.request import SlurmRequest

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Iterable


def host_counts(request: SlurmRequest) -> range:
    """The numbers of hosts that the job could have. The range is empty if its options disagree."""
    tasks, gpus = _total_tasks(request), request.gpus
    least = max(
        request.nodes or 1,
        _divided(tasks, request.ntasks_per_node) if tasks and request.ntasks_per_node else 1,
        _divided(gpus, request.gpus_per_node) if gpus and request.gpus_per_node else 1,
    )
    # Each host needs a task, and one of the GPUs that are counted in all.
    limits = [each for each in (request.max_nodes or request.nodes, tasks, gpus) if each]
    is_fixed = (tasks and request.ntasks_per_node) or (gpus and request.gpus_per_node)
    most = min(limits, default=1)
    return range(least, min(least, most) + 1 if is_fixed else most + 1)


def task_counts(request: SlurmRequest, hosts: int) -> list[int]:
    """The tasks on each host. Where they don't divide evenly, the first hosts have one more."""
    each, left = divmod(_tasks(request, hosts), hosts)
    return [each + (at < left) for at in range(hosts)]


def asks_for_tasks(request: SlurmRequest) -> bool:
    return bool(_total_tasks(request) or request.ntasks_per_node or request.ntasks_per_gpu)


def gpus_on_each(request: SlurmRequest, hosts: int) -> int:
    tasks = _divided(_tasks(request, hosts), hosts)
    return max(
        request.gpus_per_node or 0,
        _divided(request.gpus or 0, hosts),
        tasks * (request.gpus_per_task or 0),
        _divided(tasks, request.ntasks_per_gpu) if request.ntasks_per_gpu else 0,
    )


def resource_fields(request: SlurmRequest, hosts: int) -> Json:
    """The fields of a submission that give the request its resources on this many hosts."""
    gpus = gpus_on_each(request, hosts)
    tasks = 1 if request.overcommit else _divided(_tasks(request, hosts), hosts)
    cpus = max(
        tasks * (request.cpus_per_task or 1), gpus * (request.cpus_per_gpu or 0), request.min_cpus or 0
    )
    # More hosts are of use only if they bring more tasks.
    can_grow = not (request.ntasks or request.gpus) and (request.max_nodes or 0) > hosts
    return {
        "nodes": hosts,
        "max_nodes": request.max_nodes if can_grow else None,
        "slots": cpus * hosts,
        "gpus": gpus,
        "memory_mib": request.mem_mib or gpus * (request.mem_per_gpu_mib or 0),
        "slot_memory_mib": request.mem_per_cpu_mib or 0,
    }


def compress_counts(counts: Iterable[int]) -> str:
    """Write 4, 4, 2 as `4(x2),2`."""
    runs = ((count, len(list(run))) for count, run in groupby(counts))
    return ",".join(f"{count}(x{times})" if times > 1 else str(count) for count, times in runs)


def expand_counts(text: str) -> list[int]:
    runs = re.findall(r"([0-9]{1,9})(?:\(x([0-9]{1,5})\))?", text)
    return [int(count) for count, times in runs for _ in range(int(times or 1))]


def _total_tasks(request: SlurmRequest) -> int | None:
    """The number of tasks, if that does not depend on the number of hosts."""
    if request.ntasks or not request.gpus:
        return request.ntasks
    if request.gpus_per_task:
        return _divided(request.gpus, request.gpus_per_task)
    return request.gpus * request.ntasks_per_gpu if request.ntasks_per_gpu else None


def _tasks(request: SlurmRequest, hosts: int) -> int:
    if total := _total_tasks(request):
        return total
    return hosts * (
        request.ntasks_per_node or (request.gpus_per_node or 0) * (request.ntasks_per_gpu or 0) or 1
    )


def _divided(amount: int, parts: int) -> int:
    return -(-amount // parts)
