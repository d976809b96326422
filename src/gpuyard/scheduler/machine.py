"""What a machine can offer, and which requests it could never meet."""

from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from gpuyard.hardware.inventory import Gpu
from gpuyard.hardware.links import Links
from gpuyard.model.jobs import Request
from gpuyard.model.text import counted


@dataclass(frozen=True)
class Machine:
    gpus: Sequence[Gpu]
    links: Links
    slots: int

    def suitable(self, request: Request) -> list[list[Gpu]]:
        """The groups, one for each vendor, that have enough GPUs of the kind asked for."""
        by_vendor: dict[str, list[Gpu]] = {}
        for gpu in self.gpus:
            if not gpu.problem and _suits(gpu, request):
                by_vendor.setdefault(gpu.vendor, []).append(gpu)
        return [group for group in by_vendor.values() if len(group) >= request.gpus > 0]

    def refusal(self, request: Request) -> str | None:
        """Why the request could not run even if the machine were idle."""
        if request.slots > self.slots:
            return (
                f"the job asks for {counted(request.slots, 'CPU slot')}, and the server has {self.slots}; "
                "ask for fewer, or start it with `gpuyard serve --slots N`"
            )
        if not request.gpus or self.suitable(request):
            return None
        asked = f"the job asks for {describe(request)}"
        if not self.gpus:
            return f"{asked}, and this machine has no GPU; use --gpus 0, or see `gpuyard demo`"
        if sum(not gpu.problem and _suits(gpu, request) for gpu in self.gpus) >= request.gpus:
            asked += " from one vendor"
        return f"{asked}, and this machine has {_summary(self.gpus)}; see `gpuyard scan`"


def _suits(gpu: Gpu, request: Request) -> bool:
    if request.vendor not in (None, gpu.vendor):
        return False
    # To name an integrated GPU's model is to ask for it.
    return gpu.is_model(request.model) if request.model else request.integrated or not gpu.integrated


def describe(request: Request) -> str:
    return counted(request.gpus, " ".join(filter(None, (request.vendor, request.model, "GPU"))))


def _summary(gpus: Iterable[Gpu]) -> str:
    def kind(gpu: Gpu) -> str:
        memory = f" {gpu.memory_mib / 1024:.0f} GiB" if gpu.memory_mib else ""
        caveat = gpu.problem or ("integrated, so only with --integrated" if gpu.integrated else None)
        return f"{gpu.label}{memory}" + (f" ({caveat})" if caveat else "")

    return ", ".join(f"{count} x {name}" for name, count in Counter(map(kind, gpus)).items())
