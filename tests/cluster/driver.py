"""Stand-ins for NVIDIA's driver and container toolkit, with which a pod gets a test host's made-up GPUs."""

import subprocess
from functools import cache
from pathlib import Path
from tempfile import TemporaryDirectory

from tests.hosts.mirror import KERNEL, build_package

BRANCH = 620
VERSION = f"{BRANCH}.10.01"
STAND_INS = Path(__file__).with_name("stand_ins")

_LIBRARIES = "usr/lib/x86_64-linux-gnu"
_ABOUT = (
    f'const char about[] __attribute__((section(".modinfo"))) = "version={VERSION}\\0license=Dual MIT/GPL";'
)


def _compiled(*arguments, source=""):
    with TemporaryDirectory() as scratch:
        command = ["gcc", "-x", "c", "-fPIC", "-o", f"{scratch}/out", *arguments]
        subprocess.run(command, input=source.encode(), check=True)
        return Path(scratch, "out").read_bytes()


@cache
def driver_files(kernel=KERNEL):
    nvml = _compiled(
        "-shared", "-Wl,-soname,libnvidia-ml.so.1", f'-DVERSION="{VERSION}"', STAND_INS / "nvml.c"
    )
    return {
        f"{_LIBRARIES}/libnvidia-ml.so.{VERSION}": nvml,
        f"{_LIBRARIES}/libcuda.so.1": _compiled("-shared", STAND_INS / "../../support/cuda_stand_in.c"),
        f"usr/lib/modules/{kernel}/updates/nvidia.ko": _compiled("-c", "-", source=_ABOUT),
        f"usr/lib/modules/{kernel}/modules.dep": b"updates/nvidia.ko:\n",
        "usr/bin/nvidia-smi": (STAND_INS / "nvidia-smi").read_bytes(),
    }


def toolkit_files():
    return {
        "usr/bin/nvidia-ctk": (STAND_INS / "nvidia-ctk").read_bytes(),
        "usr/bin/nvidia-container-runtime": b'#!/bin/sh\nexec runc "$@"\n',
    }


def build_driver_packages(folder):
    """With empty packages in place of those that would build the module, and newer than those."""
    trigger = {"DEBIAN/triggers": "activate-noawait ldconfig\n"}
    build_package(folder, "nvidia-open", f"{VERSION}-1", driver_files() | trigger)
    build_package(folder, "nvidia-container-toolkit", "1.19.0-1", toolkit_files())
    for name in ("dkms", "gcc", "make", f"linux-headers-{KERNEL}".lower(), "linux-headers-amd64"):
        build_package(folder, name, "99:1.0")
