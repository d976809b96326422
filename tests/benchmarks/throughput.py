"""gpuyard, Grid Engine and Slurm on the same work, one after the other. Needs root on Debian 12."""

import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from contextlib import contextmanager
from pathlib import Path
from unittest.mock import patch

from gpuyard.client import Client
from gpuyard.dialects.slurm.commands import link_commands
from tests.benchmarks.peers.measure import GridEngine, Slurm, measure, timed
from tests.benchmarks.results import Result, report
from tests.support.machines import FakeMachine
from tests.support.waiting import until
from tests.tools.prepare import prepare
from tests.tools.table import PEER_ROOT

PEERS = Path(__file__).with_name("peers")
# A hundred times the peers' tasks, or the time would be that of starting `qsub`.
TASKS = 8000


class Gpuyard(GridEngine):
    def __init__(self):
        self.deletion = ("qdel", "*")
        self._server = None

    def serve(self, slots):
        self.stop()
        self._server = subprocess.Popen(
            ["gpuyard", "serve", "--slots", str(slots)], stderr=subprocess.DEVNULL
        )
        until(lambda: list(Path(os.environ["GPUYARD_HOME"]).glob("*.sock")))

    def stop(self):
        if self._server:
            self._server.terminate()
            self._server.wait()

    def array_rate(self, script, slots):
        self.serve(slots)
        return TASKS / timed(self.submission(script, "-sync", "y", "-t", f"1-{TASKS}"))

    def bulk_rate(self, jobs):
        start = time.perf_counter()
        each = ({"command": ["true", str(number)]} for number in range(jobs))
        ids = Client().submit_many(
            each, hold=True, kind="batch", name="true", stdout_path="/dev/null", merge_output=True
        )
        return len(ids) / (time.perf_counter() - start)


@contextmanager
def own_server():
    with tempfile.TemporaryDirectory() as folder:
        variables = {
            "PATH": f"{Path(sys.executable).parent}:/usr/bin:/bin",
            "GPUYARD_HOME": f"{folder}/home",
            "GPUYARD_SNAPSHOT": str(FakeMachine(Path(folder, "machine")).root),
            "HOME": folder,
        }
        with patch.dict(os.environ, variables, clear=True):
            system = Gpuyard()
            try:
                yield system
            finally:
                system.stop()


def submission_times(system):
    """The seconds of bare Python, `qsub` and `sbatch`. They take turns, since the machine's speed drifts."""
    link_commands(folder := os.environ["HOME"])
    commands = ([sys.executable, "-c", "pass"], system.held, [f"{folder}/sbatch", *Slurm.held[1:]])
    rounds = [[timed(command) for command in commands] for _ in range(51)]
    return map(statistics.median, zip(*rounds, strict=True))


def own_figures():
    with own_server() as system:
        figures = measure(system)
        return figures | dict(zip(("python_s", "qsub_s", "sbatch_s"), submission_times(system), strict=True))


def peer_figures(name):
    root = prepare(PEER_ROOT)
    with tempfile.TemporaryDirectory() as scratch:
        command = ["bash", PEERS / "run.sh", root, name, "python3", "/bench/measure.py", name]
        return json.loads(subprocess.check_output(command, env={**os.environ, "SCRATCH": scratch}))


def main():
    engine, slurm, own = peer_figures("gridengine"), peer_figures("slurm"), own_figures()
    xargs = TASKS / timed(["xargs", "-P8", "-n1", "sh", "-c", "true"], input=b"x\n" * TASKS)

    def row(title, key, unit, against, reference, target, is_floor=False):
        scale = 1000 if unit == "ms" else 1
        figures = ", ".join(
            f"{name} {each[key] * scale:,.1f}"
            for name, each in (("gpuyard", own), ("Grid Engine", engine), ("Slurm", slurm))
        )
        return Result(
            f"{title}, against {against}", own[key] / reference, target, is_floor, f"{figures} {unit}"
        )

    def against_python(name):
        seconds, python = own[f"{name}_s"], own["python_s"]
        figures = f"{seconds * 1000:.1f} against {python * 1000:.1f} ms"
        return Result(f"One {name}, against bare Python", seconds / python, 2, False, figures)

    def better(key):
        return max(engine[key], slurm[key])

    report(
        "throughput",
        [
            row("Array on 8 slots", "array_8", "tasks/s", "the better peer", better("array_8"), 50, True),
            row("Array on 8 slots", "array_8", "tasks/s", f"xargs ({xargs:,.0f})", xargs, 0.5, True),
            row(
                "Array on 64 slots", "array_64", "tasks/s", "the better peer", better("array_64"), None, True
            ),
            row("Submit to start", "start_s", "ms", "Grid Engine", engine["start_s"], 0.6),
            row("One qsub", "submission_s", "ms", "Grid Engine", engine["submission_s"], None),
            *map(against_python, ("qsub", "sbatch")),
            row("Bulk submission", "bulk", "jobs/s", "the better peer", better("bulk"), 70, True),
            row("Listing 10,000 jobs", "listing_s", "ms", "Grid Engine", engine["listing_s"], 1.5),
            row("Deleting them", "deletion_s", "ms", "Grid Engine", engine["deletion_s"], 0.25),
        ],
    )


if __name__ == "__main__":
    main()
