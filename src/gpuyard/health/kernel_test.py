"""Prepares a run of probe.py, and judges what it prints."""

import hashlib
import json
import struct
from collections.abc import Iterable
from functools import lru_cache
from importlib.resources import files
from typing import Literal

from gpuyard.hardware.inventory import Gpu
from gpuyard.health import probe
from gpuyard.health.probe import Outcome

Verdict = Literal["passed", "failed", "not run"]
Target = tuple[Gpu, str | None]
"""A GPU, and the UUID of one of its MIG devices if it has any."""

_HINTS = {
    "802": "the fabric manager is not running, or not at the driver's version",
    "803": "the driver's libraries and its module differ",
}


def _source(name: str) -> str:
    return (files("gpuyard.health") / name).read_text(encoding="utf-8")


def probe_source() -> str:
    return _source("probe.py")


def burn_in_source() -> str:
    """Return burn_in.py as one program, which brings the module that it imports."""
    module = f"sys.modules.setdefault({probe.__name__!r}, types.ModuleType('probe'))"
    return f"import sys, types\nexec({probe_source()!r}, vars({module}))\n{_source('burn_in.py')}"


def probe_arguments(targets: Iterable[Target]) -> list[str]:
    return [
        word
        for gpu, mig_device in targets
        for word in (
            "cuda" if gpu.vendor == "nvidia" else "opencl",
            gpu.id,
            mig_device or gpu.view.uuid or "",
        )
    ]


@lru_cache(maxsize=1)
def expected_digest(seed: str) -> str:
    layout = struct.Struct(f"<{probe.WORDS}I")
    mixed = (
        (word * probe.MULTIPLIER + index) & 0xFFFFFFFF
        for index, word in enumerate(layout.unpack(probe.input_words(seed)))
    )
    return hashlib.sha256(layout.pack(*(word ^ word >> 15 for word in mixed))).hexdigest()


def read_outcomes(output: str, count: int) -> list[Outcome]:
    """Return an outcome for each of the targets, from the last line that the probe has printed."""
    answer = output.strip().rpartition("\n")[2]
    try:
        outcomes = json.loads(answer)
    except ValueError:
        outcomes = None
    if isinstance(outcomes, list) and [type(each) for each in outcomes] == [dict] * count:
        return outcomes
    return [{"not_run": f"the test did not start: {answer[:200]}"}] * count


def judge(outcome: Outcome, seed: str) -> tuple[Verdict, str | None]:
    if "not_run" in outcome:
        return "not run", outcome["not_run"]
    if error := outcome.get("error"):
        hints = (hint for code, hint in _HINTS.items() if f"error {code} " in error)
        return "failed", f"{error}; {next(hints, 'see `gpuyard doctor`')}"
    if set(outcome.get("digests", ())) == {expected_digest(seed)}:
        return "passed", None
    return "failed", "the kernel's result is wrong; take the GPU out of service"
