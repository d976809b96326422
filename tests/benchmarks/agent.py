"""What an idle agent costs on a node with 8 GPUs, in each mode, and how long choosing among 16 takes.

The agents run with their default settings in the lab, on a made-up sysfs of 300 PCI functions. They read
the NVML stand-in through its real bindings, so the time that a real driver takes to answer is not in this.
"""

import os
import random
import subprocess
import tempfile
import time
import timeit
from functools import partial
from itertools import combinations
from pathlib import Path

from gpuyard.hardware.selection import best_connected
from tests.lab.cluster import Lab
from tests.support.machines import FakeMachine
from tests.support.waiting import until
from tests.support.yard import GPUYARD

IDLE_S = 120
MODES = {"n1": "device-plugin", "n2": "dra"}


def slowest_choice_ms():
    gpus, draw = [str(number) for number in range(16)], random.Random(1)
    links = {frozenset(pair): draw.choice(["NV1", "NV2", "PIX", "SYS"]) for pair in combinations(gpus, 2)}
    return 1000 * max(
        timeit.timeit(partial(best_connected, gpus, count, links), number=50) / 50 for count in range(1, 17)
    )


def make_host(root):
    machine = FakeMachine(root, real_nodes=True)
    for number in range(8):
        machine.nvidia(f"0000:a{number}:00.0", "20b5", "NVIDIA A100 80GB PCIe", 81920)
    for number in range(292):
        machine.pci(f"0000:{0x10 + number // 32:02x}:{number % 32:02x}.0", "8086:09a2", "0880")
    (root / "nvidia-smi.xml").unlink()
    (root / "run").mkdir()
    machine.install_nvml(gpus=8)


def start(lab, node, root):
    """Returns the agent's folder under /proc."""
    lab.on_node(node, f"mount --rbind /run {root}/run")
    variables = [f"GPUYARD_HOST_MOUNT={root}", "STAND_IN_DOMAIN=0"]
    options = [
        "--node",
        node,
        "--kubeconfig",
        lab.state / "agent-kubeconfig",
        "--mode",
        MODES[node],
        "--listen",
        "127.0.0.1:9400",
    ]
    enter = subprocess.Popen([lab.state / node / "in", "env", *variables, GPUYARD, "agent", *options])
    until(lambda: lab.fetch(node, "127.0.0.1:9400/readyz") == "ok\n")
    return Path("/proc", Path(f"/proc/{enter.pid}/task/{enter.pid}/children").read_text().strip())


def cpu_s(process):
    """With that of its children."""
    return sum(map(int, (process / "stat").read_text().split()[13:17])) / os.sysconf("SC_CLK_TCK")


def resident_mib(process):
    """With that of the children that it has at this moment."""
    try:
        children = " ".join(file.read_text() for file in process.glob("task/*/children")).split()
        # Until it has loaded its own program, a child shows its parent's memory.
        started = [
            child for pid in children if b"nvml" in ((child := Path("/proc", pid)) / "cmdline").read_bytes()
        ]
        pages = sum(int((each / "statm").read_text().split()[1]) for each in (process, *started))
    except (FileNotFoundError, ProcessLookupError):
        return 0
    return pages * os.sysconf("SC_PAGE_SIZE") / (1 << 20)


def main():
    print(f"best set of 1 to 16 among 16 GPUs: {slowest_choice_ms():.1f} ms at the slowest (target: 10)")
    with tempfile.TemporaryDirectory() as name:
        make_host(Path(name, "host"))
        lab = Lab(Path(name, "lab"))
        try:
            lab.up(len(MODES))
            agents = {node: start(lab, node, Path(name, "host")) for node in MODES}
            until(lambda: lab.allocatable("n1", "nvidia.com/gpu") == len(lab.devices("n2")) == 8)
            requests, before = len(lab.agent_requests()), {node: cpu_s(each) for node, each in agents.items()}
            peak, end = dict.fromkeys(MODES, 0), time.monotonic() + IDLE_S
            while time.monotonic() < end:
                peak = {node: max(peak[node], resident_mib(each)) for node, each in agents.items()}
                time.sleep(0.02)
            for node, each in agents.items():
                share = (cpu_s(each) - before[node]) / IDLE_S
                print(
                    f"{MODES[node]}: {peak[node]:.0f} MiB at the peak (target: 100), "
                    f"{share:.2%} of a core (1%)"
                )
            # Each agent also reports its node's load once a minute.
            verbs = [verb for verb, kind in lab.agent_requests()[requests:] if kind != "leases"]
            writes = sum(verb not in ("get", "list", "watch") for verb in verbs)
            print(
                f"Other requests of both in {IDLE_S} s: {len(verbs)}, of which writes: {writes} (target: 0)"
            )
        finally:
            lab.down()


if __name__ == "__main__":
    main()
