"""From the kernel's line about a GPU to its job running again on another, on one machine and on Kubernetes.

usage: python -m tests.benchmarks.failover [--faults N] [--only machine|cluster]
"""

import argparse
import os
import random
import statistics
import tempfile
import time
from contextlib import closing
from pathlib import Path

from tests.benchmarks.results import Result, report
from tests.lab.cluster import Lab
from tests.lab.cluster_yard import ClusterYard
from tests.support.machines import FakeMachine
from tests.support.waiting import until
from tests.support.yard import Yard

GRACE_S = 1
# A task finds its card in a variable on one machine, and by its device node in a pod.
SCRIPT = """{trap}echo "$HOSTNAME ${{GPUYARD_GPUS}} $(cd /dev; echo nvidia[0-9]*)" >> $JOB_ID.runs
[ $RESTARTED = 1 ] || exec sleep 600"""


def made_up(folder, gpus, real_nodes=False):
    machine = FakeMachine(folder, real_nodes)
    addresses = [f"0000:{0x10 + index:02x}:00.0" for index in range(gpus)]
    for address in addresses:
        machine.nvidia(address, "20b0", "NVIDIA A100-SXM4-40GB", 40960)
    return machine, addresses


def failover_s(yard, folder, machine, card_of, options="", trap=""):
    (folder / "job.sh").write_text(SCRIPT.format(trap=trap))
    job = int(yard.out(f"qsub -terse -cwd -o /dev/null -j y -r y -l gpu=1 {options} job.sh"))
    file = folder / f"{job}.runs"

    def cards(count):
        until(lambda: file.exists() and file.read_text().count("\n") >= count)
        return [card_of(line.split()) for line in file.read_text().splitlines()]

    (bad,) = cards(1)
    # So that the line does not always fall at the same point between two readings of the log.
    time.sleep(random.uniform(0.5, 1))
    began = time.perf_counter()
    machine.log(f"NVRM: Xid (PCI:{bad[:-2]}): 79, pid='<unknown>', GPU has fallen off the bus.")
    second = cards(2)[1]
    seconds = time.perf_counter() - began
    assert second != bad
    assert yard.client.wait(job)["state"] == "succeeded"
    return seconds


def result(title, times, target):
    figures = f"the slowest of {len(times)} faults, in seconds; the median is {statistics.median(times):.2f}"
    return Result(title, max(times), target, False, figures)


def on_one_machine(folder, faults):
    machine, _ = made_up(folder / "machine", 2 * faults + 1)
    os.environ["GPUYARD_STATE"] = str(folder / "state")
    with closing(Yard(folder / "local", machine.root, f"kill_grace_s = {GRACE_S}")) as yard:
        for title, trap, target in (
            ("One machine", "", 2),
            (f"One machine, TERM ignored for {GRACE_S} s", "trap '' TERM; ", 2 + GRACE_S),
        ):
            times = [
                failover_s(yard, yard.folder, machine, lambda words: words[1], trap=trap)
                for _ in range(faults)
            ]
            yield result(title, times, target)


def on_a_cluster(folder, faults):
    lab, modes, machines = Lab(folder / "lab"), {"n1": "dra", "n2": "device-plugin"}, {}
    try:
        lab.up(nodes=len(modes))
        for node, mode in modes.items():
            machines[node], addresses = made_up(folder / node, faults + 1, real_nodes=True)
            lab.start_agent(node, machines[node].root, "--mode", mode, "--interval", "30")
        with closing(ClusterYard(lab, folder / "cluster")) as yard:
            yard.start_server()
            total = len(modes) * len(addresses)
            until(lambda: sum(gpu["free"] for node in yard.nodes().values() for gpu in node["gpus"]) == total)

            def card_of(words):
                return addresses[int(words[-1].removeprefix("nvidia"))]

            for node, mode in modes.items():
                arguments = yard, yard.shared, machines[node], card_of, f"-l h={node}"
                yield result(f"Kubernetes, {mode}", [failover_s(*arguments) for _ in range(faults)], 10)
    finally:
        lab.down()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--faults", type=int, default=10, help="for each figure")
    parser.add_argument("--only", choices=(sites := {"machine": on_one_machine, "cluster": on_a_cluster}))
    given = parser.parse_args()
    with tempfile.TemporaryDirectory() as name:
        chosen = [each for site, each in sites.items() if given.only in (None, site)]
        report("failover", [each for measure in chosen for each in measure(Path(name), given.faults)])
