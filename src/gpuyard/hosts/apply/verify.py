"""Running the test kernels on a host's GPUs, and checking the results."""

import re
import secrets
import shlex
from collections.abc import Callable, Iterable
from dataclasses import dataclass

from gpuyard.common.errors import RefusedError
from gpuyard.common.text import listed
from gpuyard.hardware.inventory import Gpu
from gpuyard.health import kernel_test
from gpuyard.health.kernel_test import Target, Verdict
from gpuyard.health.probe import Outcome
from gpuyard.health.speeds import Speed, compare
from gpuyard.hosts.plan.amd_driver import installed_rocm
from gpuyard.hosts.survey.facts import Facts
from gpuyard.hosts.survey.holders import GPU_NODES
from gpuyard.hosts.survey.reading import Shell
from gpuyard.solvers.known_good import VerifiedSetup

_RUN = """
for python in python3 /usr/libexec/platform-python {own}; do
  if command -v "$python" > /dev/null; then printf %s {source} | "$python" -I - {arguments}; exit 0; fi
done
echo no-python
"""


@dataclass(frozen=True)
class Result:
    gpu: Gpu
    mig_device: str | None
    verdict: Verdict
    detail: str | None = None

    def __str__(self) -> str:
        return f"{self.mig_device or self.gpu.id} {self.verdict}: {self.detail}"


def verify_gpus(shell: Shell, facts: Facts, own_python: str = "python3") -> list[Result]:
    """Run a kernel on each GPU and MIG device. The input is random, so no old result can pass."""
    return _test(shell, facts, own_python, kernel_test.probe_source(), [])[0]


def burn_in(
    shell: Shell, facts: Facts, own_python: str, seconds: int, say: Callable[[str], None]
) -> tuple[list[Result], list[Speed]]:
    """Load all GPUs for this long, then run the kernel and a memory test on each, and time the links."""
    if users := [each for each in facts.holders(*GPU_NODES) if each.is_work]:
        raise RefusedError(
            f"a burn-in takes all memory of the GPUs, which {listed(users)} use; drain the host"
        )
    say(f"loading the GPUs for {seconds} s")
    return _test(shell, facts, own_python, kernel_test.burn_in_source(), [str(seconds)])


def _test(
    shell: Shell, facts: Facts, own_python: str, source: str, options: list[str]
) -> tuple[list[Result], list[Speed]]:
    results = []
    targets: list[Target] = []
    for gpu in facts.gpus:
        if gpu.view.partition_mode == "MIG":
            uuids = _mig_uuids(facts, gpu)
            targets += [(gpu, uuid) for uuid in uuids]
            results += [] if uuids else [Result(gpu, None, "not run", "MIG is on, and it has no instances")]
        elif gpu.problem:
            results.append(Result(gpu, None, "not run", gpu.problem))
        else:
            targets.append((gpu, None))
    seed = secrets.token_hex(16)
    outcomes = _run(shell, own_python, source, [*options, seed], targets) if targets else []
    results += [
        Result(*target, *kernel_test.judge(each, seed))
        for target, each in zip(targets, outcomes, strict=True)
    ]
    return sorted(results, key=lambda result: result.gpu.id), compare(facts.inventory, targets, outcomes)


def _mig_uuids(facts: Facts, gpu: Gpu) -> list[str]:
    block = facts.mig_listing(gpu) or ""
    return re.findall(r"MIG-[\w/-]+", block) or [each.uuid for each in gpu.view.partitions if each.uuid]


def _run(
    shell: Shell, own_python: str, source: str, words: list[str], targets: list[Target]
) -> list[Outcome]:
    arguments = shlex.join([*words, *kernel_test.probe_arguments(targets)])
    output = shell(_RUN.format(own=shlex.quote(own_python), source=shlex.quote(source), arguments=arguments))
    if output.strip().endswith("no-python"):
        return [{"not_run": "the host has no python3 to start the kernel with; install it"}] * len(targets)
    return kernel_test.read_outcomes(output, len(targets))


def known_good_records(facts: Facts, results: Iterable[Result]) -> list[VerifiedSetup]:
    """Return a record for each GPU model of which every GPU passed."""
    results = list(results)
    doubtful = {each.gpu.label for each in results if each.verdict != "passed"}
    installed = facts.installed_nvidia
    return [
        VerifiedSetup(
            gpu=gpu.label,
            os=str(facts.system or facts.os_name or "unknown"),
            kernel=facts.kernel or "unknown",
            driver=gpu.view.version or gpu.driver or "unknown",
            module=installed.flavour if installed and gpu.vendor == "nvidia" else None,
            rocm=installed_rocm(facts) if gpu.vendor == "amd" else None,
        )
        for gpu in (each.gpu for each in results)
        if gpu.label not in doubtful
    ]
