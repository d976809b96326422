"""Runs a kernel and a memory test on a GPU of this machine, or on each of its MIG devices."""

import secrets
import sys

from gpuyard.common import paths
from gpuyard.common.errors import HostError
from gpuyard.hardware.inventory import Gpu
from gpuyard.health import kernel_test, probe
from gpuyard.repair.cases import Failure, summary
from gpuyard.repair.programs import run


def prove(gpu: Gpu, tests_memory: bool = True) -> Failure | None:
    targets: list[kernel_test.Target] = [(gpu, None)]
    if gpu.view.partition_mode == "MIG":
        targets = [(gpu, each.uuid) for each in gpu.view.partitions if each.uuid]
    if not targets:
        return Failure("it can't be tested: MIG is on, and it has no instances", is_final=True)
    seed = secrets.token_hex(16)
    options = *(["--memory"] if tests_memory else []), f"--root={paths.host_root()}", seed
    command = [sys.executable, "-IS", probe.__file__, *options, *kernel_test.probe_arguments(targets)]
    try:
        output = run(command, "the test", 2 * probe.DEADLINE_S * len(targets))
    except HostError as error:
        return Failure(str(error))
    for outcome in kernel_test.read_outcomes(output, len(targets)):
        verdict, detail = kernel_test.judge(outcome, seed)
        if verdict == "not run":
            return Failure(f"it can't be tested: {detail}", is_final=True)
        if verdict == "failed":
            return Failure(summary(str(detail)))
    return None
