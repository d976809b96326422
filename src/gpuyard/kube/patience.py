"""Repeats a call to the Kubernetes API while that is away, as it is when its host is upgraded or lost."""

from collections.abc import Callable
from typing import TypeVar

from gpuyard.common.parallel import check_interrupt
from gpuyard.common.retry import Retrier
from gpuyard.kube.client import KubeError, explained

T = TypeVar("T")

PATIENCE_S = 120
# An API server that has just started forbids everything until it has read the roles.
_FORBIDDEN_TRIES = 4
_FORBIDDEN, _CONFLICT = 403, 409


def call_patiently(action: str, rights: str, request: Callable[[], T], patience_s: float = PATIENCE_S) -> T:
    """The request must do no harm if it is repeated. `explained` describes `action` and `rights`."""
    refusals = 0
    for _ in Retrier(patience_s, longest_pause_s=2):
        check_interrupt()
        try:
            with explained(action, rights):
                return request()
        except KubeError as error:
            refusals += error.status == _FORBIDDEN
            if refusals > _FORBIDDEN_TRIES or not (error.may_pass or error.status in (_FORBIDDEN, _CONFLICT)):
                raise
            failure = error
    raise failure
