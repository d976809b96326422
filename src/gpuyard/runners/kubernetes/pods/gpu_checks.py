"""Waits until the nodes' agents have checked the GPUs of an attempt's pods."""

import asyncio
import logging
import time
from collections.abc import Callable, Sequence

from gpuyard.batch.state.attempt import Attempt
from gpuyard.common.text import printable
from gpuyard.kube.gpu_checks import FAILED, PASSED, asks_for_check
from gpuyard.runners.kubernetes.pods.manager import Pod
from gpuyard.runners.kubernetes.pods.startup import GangStartup, ObstacleError

log = logging.getLogger(__name__)

# The check gives up on a GPU that hangs after two minutes.
_ANSWER_S = 150
_POLL_S = 0.1


async def await_gpu_checks(
    attempt: Attempt, pods: Sequence[Pod], startup: GangStartup, report: Callable[[str], None]
) -> None:
    """Raise an error that queues the task again if a GPU fails. A check that can't be made stops nothing."""
    deadline = time.monotonic() + _ANSWER_S
    for pod, grant in zip(pods, attempt.host_grants, strict=True):
        if not (grant.cards and asks_for_check(pod.name) and pod.host.has_agent):
            continue
        while not (answer := pod.host.check_answers.get(pod.name)) and time.monotonic() < deadline:
            startup.check()
            report(f"its GPUs on {pod.node} are being checked")
            await asyncio.sleep(_POLL_S)
        outcome = f"the check of its GPUs on {pod.node}: {printable(answer or 'the agent gave no answer')}"
        if answer != PASSED:
            log.warning("job %s: %s", attempt.label, outcome)
        if answer and answer.startswith(FAILED):
            startup.check()
            raise ObstacleError(outcome)
