"""Running scripts as root on a host, and copying files to it."""

import os
import shlex
import subprocess
import threading
import time
from collections.abc import Iterable
from contextlib import suppress
from functools import partial
from itertools import chain
from pathlib import Path

from gpuyard.common.errors import HostError, HostLostError
from gpuyard.common.host_names import Target
from gpuyard.common.parallel import POLL_S, check_interrupt

CONNECTION_LOST = "the connection was lost; run the command again to go on"

_LOGIN_TIMEOUT_S = 60
_CHUNK_BYTES = 1 << 20
# The script arrives on stdin, where other users can't see it and no second shell parses it.
# Every failure becomes status 1, so that it is never mistaken for a signal or for ssh's own 255.
_RUN = '(eval "$(cat)") 2>&1; [ $? = 0 ]'
# A lost connection looks like the end of the input, so the size is compared before the rename.
_PUT = (
    'umask 077; copy=$1.gpuyard-partial; cat > "$copy" && [ "$(wc -c < "$copy")" = "$2" ] && '
    'chmod "$3" "$copy" && mv -T "$copy" "$1" || { rm -f "$copy"; exit 1; }'
)


class PasswordNeededError(HostError):
    """sudo on the host wants a password, and the transport has none."""


class Transport:
    """Reaches this machine, or a chroot on it. `SshTransport` reaches other machines."""

    def __init__(self, target: Target) -> None:
        self.target = target
        self.sudo_password: str | None = None
        self._sudo: list[str] | None = None

    def run(self, script: str, timeout_s: float = 600) -> str:
        """Run a shell script and return its output. If it fails, the output is the error's message."""
        return self._as_root(["sh", "-c", _RUN], [os.fsencode(script)], timeout_s)

    def put(self, source: Path, destination: str, mode: str = "644", timeout_s: float = 3600) -> None:
        """Stream a file to the host. The destination is replaced only once all of it has arrived."""
        with source.open("rb") as file:
            command = ["sh", "-c", _PUT, "sh", destination, str(source.stat().st_size), mode]
            self._as_root(command, iter(partial(file.read, _CHUNK_BYTES), b""), timeout_s)

    def network_name(self) -> str | None:
        """Return the name or address under which this machine connects to the host, if it is another."""
        return None

    def close(self) -> None:
        """End the connection, if there is one. The next command opens a new one."""

    def _as_root(self, command: list[str], stdin: Iterable[bytes], timeout_s: float) -> str:
        if self._sudo is None:
            self._sudo = self._find_sudo()
        if self.target.chroot:
            command = ["chroot", self.target.chroot, *command]
        if "-S" in self._sudo:
            stdin = chain([self._password_line()], stdin)
        done = self._execute([*self._sudo, *command], stdin, timeout_s)
        if not 0 <= done.returncode < 128:
            self.close()
            raise HostLostError(CONNECTION_LOST)
        if done.returncode:
            raise HostError((done.stdout + done.stderr).strip() or "a command failed; look at the host")
        return done.stdout

    def _find_sudo(self) -> list[str]:
        """Return the words that make a command run as root on this host."""
        if self._execute(["id", "-u"], [], _LOGIN_TIMEOUT_S).stdout.split()[-1:] == ["0"]:
            return []
        if self._execute(["sudo", "-n", "true"], [], _LOGIN_TIMEOUT_S).returncode == 0:
            return ["sudo", "-n", "-H"]
        if self.sudo_password is None:
            raise PasswordNeededError(
                "sudo there is missing or wants a password; log in as root, or run from a terminal"
            )
        # With -k, sudo always reads the password, which would otherwise become the script's first line.
        sudo = ["sudo", "-S", "-k", "-H", "-p", ""]
        if self._execute([*sudo, "true"], [self._password_line()], _LOGIN_TIMEOUT_S).returncode:
            raise HostError("sudo there refused the password; check it, and that the user may use sudo")
        return sudo

    def _password_line(self) -> bytes:
        return os.fsencode(f"{self.sudo_password}\n")

    def _execute(
        self, command: list[str], stdin: Iterable[bytes], timeout_s: float
    ) -> subprocess.CompletedProcess[str]:
        """Run a command as the user who logged in."""
        return run_process(["/bin/sh", "-c", shlex.join(command)], stdin, timeout_s)


def run_process(
    command: list[str], stdin: Iterable[bytes], timeout_s: float, detached: bool = False
) -> subprocess.CompletedProcess[str]:
    """Run a local program. A `detached` one has no terminal, and so does not get Ctrl-C itself."""
    check_interrupt()
    deadline, pipe = time.monotonic() + timeout_s, subprocess.PIPE
    reader, writer = os.pipe()
    with open(reader, "rb") as input_end:
        process = subprocess.Popen(
            command, stdin=input_end, stdout=pipe, stderr=pipe, start_new_session=detached
        )
    threading.Thread(target=_write_all, args=(writer, stdin), daemon=True).start()
    try:
        while time.monotonic() < deadline:
            with suppress(subprocess.TimeoutExpired):
                output = (data.decode(errors="replace") for data in process.communicate(timeout=POLL_S))
                return subprocess.CompletedProcess(command, process.returncode, *output)
            check_interrupt()
    finally:
        # A process that sudo has started is root's, and can't be killed by its caller.
        with suppress(PermissionError):
            process.kill()
    raise HostError(f"it did not finish within {timeout_s:.0f} s; look at the host")


def _write_all(descriptor: int, chunks: Iterable[bytes]) -> None:
    # If the command ends early, its exit status reports why. `put` has closed its file by then.
    with suppress(OSError, ValueError), open(descriptor, "wb") as pipe:
        pipe.writelines(chunks)
