"""How the server asks for a check of a pod's GPUs, and how the node's agent answers.

The request is in the pod's name, which the kubelet tells the agent, so neither side needs a further right.
"""

import re
from collections.abc import Mapping

CHECKED = "GPUsChecked"
"""The node's condition that holds the answers."""
CHECK_SUFFIX = "-check"
PASSED, FAILED, NOT_RUN = "passed", "failed", "not run"

_ASKING_POD = re.compile(rf"gpuyard-[0-9]+-[0-9a-f]+{CHECK_SUFFIX}-[0-9]+")


def asks_for_check(pod: str) -> bool:
    return bool(_ASKING_POD.fullmatch(pod))


def format_answers(answers: Mapping[str, str]) -> str:
    return "\n".join(f"{pod}: {answer}" for pod, answer in sorted(answers.items()))


def parse_answers(message: str) -> dict[str, str]:
    """Each pod's answer, which begins with one of the three verdicts."""
    return {pod: answer for pod, _, answer in (line.partition(": ") for line in message.splitlines())}
