"""Plain advice from an attempt's figures. A figure that could not be read leads to none."""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from statistics import fmean

from gpuyard.batch.stats.record import GpuRecord
from gpuyard.catalog.kinds import find_kind
from gpuyard.catalog.mig import MigCard, Profile, cards_of
from gpuyard.common.errors import GpuyardError
from gpuyard.common.text import counted
from gpuyard.common.units import MIB, format_size

USED_FROM_PERCENT = 1
_LOW, _SATURATED = 0.3, 0.9
# A sample can miss a peak, and a MIG instance has a little less than its name says.
_HEADROOM = 0.9
# Before this, a job is mostly starting up.
_TELLING_S = 60
_POD_START_S = 10
_MANY_SLOTS = 4
_FRACTIONS = (0.25, 0.5)


def least_measured_s(ran_s: float, interval_s: float) -> float:
    """For how long a GPU must have been read to be judged: three samples, and about half of the run."""
    return max(2.5 * interval_s, ran_s / 2 - _POD_START_S)


def gpu_advice(
    gpus: Sequence[GpuRecord], least_s: float, cpu_part: float | None, has_fractions: bool
) -> Iterator[str]:
    """`cpu_part` is how much of its slots' time the attempt has used."""
    measured = [gpu for gpu in gpus if gpu.measured_s and gpu.measured_s >= least_s]
    used = [gpu for gpu in measured if (gpu.peak_busy_percent or 0) >= USED_FROM_PERCENT]
    if unused := len(measured) - len(used):
        yield _unused(unused, len(gpus))
    busy = fmean(gpu.busy_s / gpu.measured_s / gpu.share for gpu in used) if used else None
    if busy is not None and busy < _LOW and used[0].measured_s >= _TELLING_S and used[0].share == 1:
        subject = "Its GPU was" if len(gpus) == 1 else "The GPUs that it used were"
        remedy = "look for time spent on loading data, or try larger batches"
        if cpu_part and cpu_part >= _SATURATED:
            remedy = "its CPU slots were full, so more slots may feed it faster"
        yield f"{subject} busy only {busy:.0%} of the time; {remedy}."
    # A GPU whose load is unknown may have been needed too.
    needed = [gpu for gpu in gpus if gpu in used or gpu not in measured]
    if (
        len(needed) == 1
        and busy is not None
        and busy < _SATURATED
        and (smaller := _smaller(used[0], has_fractions))
    ):
        yield smaller


def host_advice(
    slots: int, cores: float | None, ran_s: float, asked_mib: int, peak_mib: float | None
) -> Iterator[str]:
    if ran_s < _TELLING_S:
        return
    if cores is not None and slots >= _MANY_SLOTS and cores < slots * _LOW:
        yield f"It used {cores:.1f} of its {slots} CPU slots on average; with fewer, it may start sooner."
    if peak_mib and peak_mib < asked_mib * _LOW:
        yield f"It used at most {_size(peak_mib)} of the {_size(asked_mib)} of memory that it asked for."


def _unused(unused: int, count: int) -> str:
    if unused < count:
        verb = "was" if unused == 1 else "were"
        remedy = f"ask for {count - unused}, or make the program use all"
        return f"{unused} of {count} GPUs {verb} never used; {remedy}."
    subject = "Its GPU was" if count == 1 else f"{count} of {counted(count, 'GPU')} were"
    return f"{subject} never used; check that the program finds a GPU, or ask for none."


def _smaller(gpu: GpuRecord, has_fractions: bool) -> str | None:
    if not (gpu.peak_memory_mib and gpu.memory_mib) or gpu.mig or gpu.share < 1:
        return None
    needed = gpu.peak_memory_mib / _HEADROOM / gpu.memory_mib
    subject = f"Its peak of {_size(gpu.peak_memory_mib)} of GPU memory"
    if (card := _mig_card(gpu)) and (profile := _smallest_profile(card, needed)):
        name, compute = profile.name, f"{profile.compute}/{card.whole.compute}"
        return f"{subject} fits a {name} slice (`--mig {name}`), which has {compute} of the compute."
    if has_fractions and (fraction := next((each for each in _FRACTIONS if needed <= each), None)):
        return f"{subject} fits {fraction} of this card (`-l gpu={fraction}`)."
    return None


def _mig_card(gpu: GpuRecord) -> MigCard | None:
    def distance_mib(card: MigCard) -> float:
        return abs(int(card.whole.name.partition(".")[2].removesuffix("gb")) * 1024 - (gpu.memory_mib or 0))

    with suppress(GpuyardError):
        # A model may come in several sizes.
        return min(cards_of(find_kind(gpu.pci_ids or gpu.model or "")), key=distance_mib)
    return None


def _smallest_profile(card: MigCard, needed: float) -> Profile | None:
    plain = (each for each in card.profiles if each.name.endswith("gb") and each.size < card.whole.size)
    return next((each for each in plain if each.size / card.whole.size >= needed), None)


def _size(mib: float) -> str:
    return format_size(mib * MIB)
