"""Runs the host's own programs, also from a pod that has the host's root folder mounted."""

import os
import signal
import subprocess
from collections.abc import Mapping, Sequence

from gpuyard.common import paths
from gpuyard.common.errors import HostError

_ENVIRONMENT = {
    "PATH": "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin:/opt/rocm/bin",
    "LC_ALL": "C",
    # In a chroot, systemctl would otherwise do nothing, and report success.
    "SYSTEMD_IGNORE_CHROOT": "1",
    "SYSTEMD_OFFLINE": "0",
}
_MESSAGE_LENGTH = 300


def on_host(*command: str, timeout_s: float = 120) -> str:
    root = paths.host_root()
    return run(command if root == root.parent else ("chroot", str(root), *command), command[0], timeout_s)


def run(command: Sequence[str], name: str, timeout_s: float, variables: Mapping[str, str] = {}) -> str:
    """Return what the command prints. If it fails, raise HostError with the start of that."""
    try:
        child = subprocess.Popen(
            command,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            errors="replace",
            process_group=0,
            env={**os.environ, **_ENVIRONMENT, **variables},
        )
    except OSError as error:
        raise HostError(f"{name} can't be run: {error.strerror}") from error
    try:
        output = child.communicate(timeout=timeout_s)[0]
    except subprocess.TimeoutExpired as error:
        # It is not waited for, because a process that is stuck inside the driver does not die.
        os.killpg(child.pid, signal.SIGKILL)
        raise HostError(f"{name} gave no answer in {timeout_s:.0f} s") from error
    if child.returncode:
        message = " ".join(output.split())[:_MESSAGE_LENGTH].rstrip(".")
        raise HostError(f"{name} ended with status {child.returncode}: {message}")
    return output
