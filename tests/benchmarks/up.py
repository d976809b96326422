"""The time of `gpuyard up` against that of kubeadm by hand, on like hosts that have their GPU driver."""

import argparse
import statistics
import subprocess
import sys
import tempfile
import time
from contextlib import closing
from pathlib import Path

from gpuyard.bundle.stored import open_bundle
from tests.benchmarks.bare_kubeadm import form_cluster
from tests.benchmarks.results import Result, report
from tests.cluster.bundles import write_test_bundle
from tests.cluster.room import MachineRoom

_QUEUE_BEGINS = "starting the agent and the queue's server"


def time_kubeadm(room, bundle):
    parts, start = open_bundle(bundle), time.monotonic()
    form_cluster(room, parts)
    return time.monotonic() - start


def time_up(room, bundle, is_verbose):
    """The seconds until Kubernetes is up, and until the queue takes jobs too."""
    room.write_spec()
    command = [*room.prefix, "gpuyard", "up", "--yes", "--bundle", bundle]
    pipes = {"stdin": subprocess.DEVNULL, "stdout": subprocess.DEVNULL, "stderr": subprocess.PIPE}
    start, lines = time.monotonic(), []
    with subprocess.Popen(command, cwd=room.folder, env=room.variables, text=True, **pipes) as process:
        lines += ((time.monotonic() - start, line) for line in process.stderr)
    whole = time.monotonic() - start
    if is_verbose or process.returncode:
        sys.stderr.writelines(f"{seconds:6.1f} {line}" for seconds, line in lines)
    assert process.returncode == 0, room.report()
    return next(seconds for seconds, line in lines if _QUEUE_BEGINS in line), whole


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--hosts", type=int, default=3)
    parser.add_argument("--rounds", type=int, default=2)
    parser.add_argument("--verbose", action="store_true", help="print when `up` reached each step")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as name:
        bundle = write_test_bundle(Path(name, "bundle"))

        def on_new_hosts(measure, *arguments):
            with closing(MachineRoom(Path(tempfile.mkdtemp(dir=name)))) as room:
                room.add_hosts(options.hosts)
                return measure(room, bundle, *arguments)

        rounds = [
            (on_new_hosts(time_kubeadm), *on_new_hosts(time_up, options.verbose))
            for _ in range(options.rounds)
        ]
    bare, formed, whole = map(statistics.median, zip(*rounds, strict=True))
    results = [
        Result(
            f"`up` on {options.hosts} hosts, {until}, over kubeadm by hand",
            seconds / bare,
            1.5,
            False,
            f"{seconds:.0f} s against {bare:.0f} s",
        )
        for until, seconds in (("until the nodes are ready", formed), ("until the queue takes jobs", whole))
    ]
    report("up", results)


if __name__ == "__main__":
    main()
