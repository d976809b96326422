"""A seeded soak of mixed faults. It needs root, and for `cluster` what the lab needs."""

import argparse
import os
import shutil
import sys
import tempfile
from contextlib import ExitStack, closing
from pathlib import Path

from tests.lab.cluster import Lab
from tests.soak.sites import Cluster, OneMachine
from tests.soak.soak import Soak


def counts(counter):
    return ", ".join(f"{count} {name}" for name, count in counter.most_common())


def main():
    parser = argparse.ArgumentParser(prog="python -m tests.soak", description=__doc__)
    parser.add_argument("site", choices=("machine", "cluster"))
    parser.add_argument("--faults", type=int, default=1000)
    parser.add_argument("--seed", type=int, default=1)
    given, folder = parser.parse_args(), Path(tempfile.mkdtemp(prefix="soak-"))
    os.environ["GPUYARD_STATE"] = str(folder / "own-state")
    print(f"The logs are in {folder}, which is kept if the soak fails.", flush=True)
    with ExitStack() as stack:
        if given.site == "cluster":
            stack.callback((lab := Lab(folder / "lab")).down)
            lab.up(nodes=3)
        site = Cluster(folder, lab) if given.site == "cluster" else OneMachine(folder)
        outcome = Soak(stack.enter_context(closing(site)), given.seed).run(given.faults)
    print(
        f"{given.faults} faults with seed {given.seed} in {outcome.seconds:.0f} s: {counts(outcome.faults)}"
    )
    print(f"{outcome.resets} resets; {outcome.jobs} jobs, whose runs ended as: {counts(outcome.endings)}")
    print(
        "\n".join(outcome.problems)
        or "No job was lost or ran twice, no GPU was given twice, and every curable card is back."
    )
    if not outcome.problems:
        shutil.rmtree(folder)
    return int(bool(outcome.problems))


sys.exit(main())
