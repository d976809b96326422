"""The installed `gpuyard` command."""

import subprocess
import sys
from pathlib import Path

GPUYARD = Path(sys.executable).with_name("gpuyard")


def gpuyard(*arguments, **options):
    options = {
        "stdin": None if "input" in options else subprocess.DEVNULL,
        "capture_output": True,
        "text": True,
        "timeout": 120,
        **options,
    }
    return subprocess.run([GPUYARD, *map(str, arguments)], **options)


SLOW_MODULES = ("re", "enum", "typing", "json", "socket", "pathlib", "collections", "contextlib", "functools")
"""A usual `qsub` or `sbatch` imports none of these."""
