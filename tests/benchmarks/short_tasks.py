"""gpuyard, HyperQueue and xargs on tasks of `true`, each through its quickest interface.

They take turns, so that the machine's load affects all alike. TASKS, JOBS and ROUNDS set the sizes.
"""

import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections import Counter
from contextlib import closing
from pathlib import Path

from gpuyard.client import Client
from tests.benchmarks.peers.measure import timed
from tests.benchmarks.results import Result, report
from tests.benchmarks.throughput import PEERS, own_server
from tests.support.machines import a100_box
from tests.support.shared_machine import SharedMachine
from tests.tools.prepare import prepare
from tests.tools.table import HYPERQUEUE

TASKS, JOBS = int(os.environ.get("TASKS", "5000")), int(os.environ.get("JOBS", "10000"))
ROUNDS = int(os.environ.get("ROUNDS", "2"))
QUIET = {"name": "true", "stdout_path": "/dev/null", "merge_output": True}
_AS_A_USER = f"""
import time
from gpuyard.client import Client
client = Client()
for tasks in (1, {TASKS}):
    start = time.perf_counter()
    job = client.wait(client.submit(["true"], tasks=f"1-{{tasks}}", **{QUIET})["id"])
    assert job["state"] == "succeeded", job
print(time.perf_counter() - start)
"""


def array(client):
    assert client.wait(client.submit(["true"], tasks=f"1-{TASKS}", **QUIET)["id"])["state"] == "succeeded"


def separate_jobs(client):
    """No two have the same request. HyperQueue's jobs differ only in their slots, which is less work."""
    jobs = ({"slots": 1 + number % 4, "runtime_s": 600 + number} for number in range(JOBS))
    client.wait(client.submit_many(jobs, command=["true"], **QUIET)[-1])
    for job in list(client.jobs()):
        client.wait(job["id"])


def own_seconds(work, slots):
    with own_server() as server:
        server.serve(slots)
        client = Client()
        client.wait(client.submit(["true"], **QUIET)["id"])
        start = time.perf_counter()
        work(client)
        seconds = time.perf_counter() - start
        assert set(Counter(job["state"] for job in client.jobs(finished=True))) == {"succeeded"}
    return seconds


def service_seconds(slots):
    """The array under the system service, where each task runs as its owner in cgroups of its own."""
    with tempfile.TemporaryDirectory() as name:
        a100_box(Path(name, "box"))
        with closing(SharedMachine(Path(name), f"slots = {slots}", has_cgroups=True)) as machine:
            command = machine.command("alice", f"exec {sys.executable} -")
            return float(subprocess.check_output(command, input=_AS_A_USER, text=True))


def hyperqueue_seconds(work, slots, count):
    command = [prepare(HYPERQUEUE) / "bin/python", PEERS / "hq.py", work, str(slots), str(count)]
    result = subprocess.run(command, capture_output=True, text=True, env={"PATH": "/usr/bin:/bin"})
    if result.returncode:
        raise SystemExit(result.stderr)
    return float(result.stdout)


def median_rates(count, rounds, *measures):
    seconds = [[measure() for measure in measures] for _ in range(rounds)]
    return [count / statistics.median(each) for each in zip(*seconds, strict=True)]


def array_results(slots):
    own, service, peer, xargs = median_rates(
        TASKS,
        ROUNDS,
        lambda: own_seconds(array, slots),
        lambda: service_seconds(slots),
        lambda: hyperqueue_seconds("array", slots, TASKS),
        lambda: timed(
            ["xargs", f"-P{slots}", "-n1", "true"], input=b"x\n" * TASKS, env={"PATH": "/usr/bin:/bin"}
        ),
    )
    figures = f"gpuyard {own:,.0f}, HyperQueue {peer:,.0f}, xargs {xargs:,.0f} tasks/s"
    return [
        Result(f"Array on {slots} slots, against HyperQueue", own / peer, 2, True, figures),
        Result(f"Array on {slots} slots, against xargs", own / xargs, 0.5, True, figures),
        Result(
            f"Array on {slots} slots under the system service, against HyperQueue",
            service / peer,
            2,
            True,
            f"gpuyard {service:,.0f} tasks/s",
        ),
    ]


def main():
    results = [*array_results(8), *array_results(64)]
    own, peer = median_rates(
        JOBS, 1, lambda: own_seconds(separate_jobs, 8), lambda: hyperqueue_seconds("jobs", 8, JOBS)
    )
    figures = f"gpuyard {own:,.0f}, HyperQueue {peer:,.0f} jobs/s, submitted and run on 8 slots"
    results.append(Result(f"{JOBS:,} separate jobs, against HyperQueue", own / peer, 1, True, figures))
    report("short_tasks", results)


if __name__ == "__main__":
    main()
