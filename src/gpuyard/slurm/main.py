"""The program behind all of Slurm's commands. It runs the one by whose name it was called."""

import os
import sys

from gpuyard.dialects.slurm.commands import COMMANDS, PROGRAM


def main() -> int:
    if os.path.basename(sys.argv[0]) not in COMMANDS:
        del sys.argv[0]
    if not sys.argv or (name := os.path.basename(sys.argv[0])) not in COMMANDS:
        print(
            f"usage: {PROGRAM} {'|'.join(COMMANDS)} [ARGUMENT...]\n"
            "`gpuyard slurm-commands DIR` puts each in a folder under its own name.",
            file=sys.stderr,
        )
        return 2
    # The module `importlib` is slow to import.
    status: int = __import__(f"gpuyard.slurm.{name}", fromlist=["main"]).main()
    return status
