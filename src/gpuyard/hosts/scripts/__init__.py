"""The shell functions that run on hosts, and the scripts that are assembled from them."""

import shlex
from collections.abc import Sequence
from functools import cache
from importlib.resources import files

Call = tuple[str, ...]
"""A program or one of these functions, with its arguments. Each word is quoted, so no shell parses it."""

# In the boot script, this line separates the functions from the calls.
BOOT_CALLS = "# This host's GPUs."

# The files that a boot script can need, with the functions that it calls in each.
_BOOT_FUNCTIONS = {
    "hardware/vendors/nvidia/cdi": ("nvidia_cdi",),
    "hosts/scripts/cdi": ("nvidia_cdi", "drm_cdi"),
    "hosts/scripts/partitions": ("mig_set", "amd_partition"),
    "hosts/scripts/persistence": ("mig_set", "persistence_on"),
    "hosts/scripts/vfio": ("vfio_bind",),
    "hosts/scripts/vgpu": ("enable_functions", "vgpu_create"),
}


@cache
def _read(*names: str) -> str:
    return "".join((files("gpuyard") / f"{name}.sh").read_text(encoding="utf-8") for name in names)


def _common_library() -> str:
    apt, dnf = _read("hosts/scripts/apt"), _read("hosts/scripts/dnf")
    return (
        f"{_read('hosts/scripts/base', 'hosts/scripts/membership')}if has apt-get; then\n{apt}else\n{dnf}fi\n"
    )


def survey_library() -> str:
    return _common_library() + _read("hosts/survey/survey")


def step_library() -> str:
    names = ("journal", "system", "kernel", "packages", "bundled", "runtime", "node")
    own = (f"hosts/scripts/{name}" for name in names)
    return _common_library() + _read(*own, *_BOOT_FUNCTIONS)


def with_base(name: str) -> str:
    """Return a script of another package, after the basic functions."""
    return _read("hosts/scripts/base", "hosts/scripts/membership", name)


def boot_script(calls: Sequence[Call]) -> str:
    """Return the script that repeats the calls at each boot. If one fails, the others still run."""
    used = [
        name for name, functions in _BOOT_FUNCTIONS.items() if any(call[0] in functions for call in calls)
    ]
    header = "#!/bin/sh\n# Written by gpuyard, which replaces it. It runs at each boot.\nset -eu\n"
    body = "".join(f"attempt {shlex.join(call)}\n" for call in calls)
    return f'{header}{_read("hosts/scripts/base", *used)}\n{BOOT_CALLS}\n{body}[ "$failures" = 0 ]\n'
