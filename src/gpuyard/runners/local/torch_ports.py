"""Gives each task a port of its own for torchrun, since all tasks share this machine's network."""

import random
import socket

from gpuyard.common.errors import GpuyardError
from gpuyard.jobs.types import AttemptId
from gpuyard.runners.task import TORCH_PORTS

_TRIES = 1000


class TorchPorts:
    def __init__(self) -> None:
        self._given: dict[AttemptId, int] = {}
        self._taken: set[int] = set()

    def take(self, attempt: AttemptId) -> int:
        """The choice is random, so that it hardly meets one of another server's that is not in use yet."""
        for _ in range(_TRIES):
            if (port := random.choice(TORCH_PORTS)) not in self._taken and _is_free(port):
                self._given[attempt] = port
                self._taken.add(port)
                return port
        raise GpuyardError(f"no port from {TORCH_PORTS[0]} to {TORCH_PORTS[-1]} is free")

    def free(self, attempt: AttemptId) -> None:
        self._taken.discard(self._given.pop(attempt, 0))


def _is_free(port: int) -> bool:
    # This runs for every task, and the wrappers of `socket.socket` would double its cost.
    try:
        # PyTorch listens on both families at once where it can.
        probe = socket.SocketType(socket.AF_INET6)
    except OSError:
        probe = socket.SocketType()
    try:
        if probe.family == socket.AF_INET6:
            probe.setsockopt(socket.IPPROTO_IPV6, socket.IPV6_V6ONLY, 0)
        probe.bind(("", port))
    except OSError:
        return False
    finally:
        probe.close()
    return True
