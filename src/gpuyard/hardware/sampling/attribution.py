"""Divides a GPU's sample among those who hold it."""

from collections.abc import Callable, Iterable, Mapping

from gpuyard.hardware.sampling.samples import GpuSample, GpuUse, ProcessUse


def attribute(
    gpu: str, sample: GpuSample | None, parts: Mapping[str, float], holder_of: Callable[[int], str | None]
) -> dict[str, GpuUse]:
    """`parts` says how much of the GPU each holder has, and `holder_of` whose a process is."""
    if sample is None:
        return {holder: GpuUse(gpu, part) for holder, part in parts.items()}
    load = sample.load
    if list(parts.values()) == [1]:
        whole = GpuUse(gpu, 1, load.busy_percent, load.memory_used_mib, load.power_w, sample.energy_j)
        return dict.fromkeys(parts, whole)
    processes: dict[str | None, list[ProcessUse]] = {}
    for process in sample.processes:
        holder = holder_of(process.pid)
        processes.setdefault(holder if holder in parts else None, []).append(process)
    # In a container the driver may hide processes, or give the host's pids. So a holder without a process
    # is known to have none only if every process has been traced to a holder.
    is_complete = bool(processes) and None not in processes
    busy = {holder: _busy(holder, processes, load.busy_percent, is_complete) for holder in parts}
    all_busy = _total(busy.values())
    uses = {}
    for holder, part in parts.items():
        own = processes.get(holder, [])
        memory_mib = _total(each.memory_mib for each in own) if own or is_complete else None
        weight = (busy[holder] or 0) / all_busy if all_busy and is_complete else part
        power_w = None if load.power_w is None else load.power_w * weight
        uses[holder] = GpuUse(gpu, part, busy[holder], memory_mib, power_w)
    return uses


def _busy(
    holder: str, processes: Mapping[str | None, list[ProcessUse]], whole: float | None, is_complete: bool
) -> float | None:
    if holder not in processes:
        return 0 if whole == 0 or (is_complete and whole is not None) else None
    if len(processes) == 1 and whole is not None:
        return whole
    if (own := _total(each.busy_percent for each in processes[holder])) is not None:
        return min(own, 100)
    return 0 if whole == 0 else None


def _total(values: Iterable[float | None]) -> float | None:
    listed = list(values)
    return None if None in listed else sum(filter(None, listed))
