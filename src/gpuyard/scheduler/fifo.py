"""First come, first served.

A job that must wait keeps later jobs off everything that it could use, so it never starves. Later
jobs that want other GPUs, or none, go ahead.
"""

import heapq
from collections.abc import Iterable, Mapping, Set
from dataclasses import dataclass, field
from itertools import combinations

from gpuyard.hardware.inventory import Gpu
from gpuyard.hardware.links import link_score
from gpuyard.hardware.selection import best_connected
from gpuyard.model.jobs import Request
from gpuyard.model.text import counted
from gpuyard.scheduler.machine import Machine, describe

# Cards of one kind report slightly different sizes, with ECC on or off for one.
_MEMORY_STEP_MIB = 4096


@dataclass(frozen=True)
class Start:
    job: int
    request: Request
    gpus: tuple[Gpu, ...]


@dataclass
class Decision:
    starts: list[Start] = field(default_factory=list)
    waits: dict[Request, str] = field(default_factory=dict)
    """Why the jobs that remain with each request must wait."""


def schedule(
    lines: Mapping[Request, Iterable[int]], machine: Machine, busy: Set[str], free_slots: int
) -> Decision:
    """`lines` holds the pending job ids of each request, oldest first; `busy` the ids of GPUs in use.

    A line is left at its first job that can't start, so a pass costs by lines and starts, not by jobs.
    """
    decision = Decision()
    free = {gpu.id for gpu in machine.gpus} - busy
    kept_for: dict[str, int] = {}
    slots_kept_for = None
    cursors = {request: iter(line) for request, line in lines.items()}
    heads = [(job, request) for request, cursor in cursors.items() if (job := next(cursor, None)) is not None]
    heapq.heapify(heads)
    while heads:
        job, request = heapq.heappop(heads)
        groups = machine.suitable(request)
        if refusal := machine.refusal(request):
            decision.waits[request] = refusal
        elif (gpus := _choose(request, groups, free - kept_for.keys(), machine)) is None:
            decision.waits[request] = _shortage(request, groups, free, kept_for)
            kept_for = {gpu.id: job for group in groups for gpu in group} | kept_for
        elif slots_kept_for is not None:
            decision.waits[request] = f"job {slots_kept_for} came first and waits for CPU slots"
        elif request.slots > free_slots:
            needed = counted(request.slots, "CPU slot")
            decision.waits[request] = f"needs {needed}; {max(free_slots, 0)} of {machine.slots} free"
            slots_kept_for = job
        else:
            decision.starts.append(Start(job, request, gpus))
            free -= {gpu.id for gpu in gpus}
            free_slots -= request.slots
            if (following := next(cursors[request], None)) is not None:
                heapq.heappush(heads, (following, request))
    return decision


def _choose(
    request: Request, groups: list[list[Gpu]], free: Set[str], machine: Machine
) -> tuple[Gpu, ...] | None:
    """Cards of one model before a mix. Among models: discrete, then best connected, then most memory."""
    if not request.gpus:
        return ()
    mixes = [[gpu for gpu in group if gpu.id in free] for group in groups]
    models: dict[tuple[str, int], list[Gpu]] = {}
    for gpu in (gpu for mix in mixes for gpu in mix):
        models.setdefault((gpu.label, round((gpu.memory_mib or 0) / _MEMORY_STEP_MIB)), []).append(gpu)

    def best_of(pool: list[Gpu]) -> tuple[Gpu, ...]:
        chosen = best_connected([gpu.id for gpu in pool], request.gpus, machine.links)
        return tuple(gpu for gpu in pool if gpu.id in chosen)

    def merit(gpus: tuple[Gpu, ...]) -> tuple[bool, int, int]:
        links = (machine.links.get(frozenset((a.id, b.id))) for a, b in combinations(gpus, 2))
        return not gpus[0].integrated, sum(map(link_score, links)), gpus[0].memory_mib or 0

    for pools in (models.values(), mixes):
        if choices := [best_of(pool) for pool in pools if len(pool) >= request.gpus]:
            return max(choices, key=merit)
    return None


def _shortage(request: Request, groups: list[list[Gpu]], free: Set[str], kept_for: Mapping[str, int]) -> str:
    suitable = [gpu.id for group in groups for gpu in group]
    idle = [gpu for gpu in suitable if gpu in free]
    ahead = [kept_for[gpu] for gpu in idle if gpu in kept_for]
    reason = f"needs {describe(request)}; {len(idle)} of {len(suitable)} free"
    return f"{reason}, but job {min(ahead)} came first" if ahead else reason
