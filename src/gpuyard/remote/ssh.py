"""Reaching a host through the system's OpenSSH client, which applies the user's own config."""

import os
import re
import shlex
import shutil
import subprocess
from collections.abc import Iterable
from dataclasses import dataclass
from tempfile import TemporaryDirectory

from gpuyard.common.errors import HostError, HostLostError
from gpuyard.common.host_names import Target
from gpuyard.remote.transport import CONNECTION_LOST, Transport, run_process

_SSH_FAILED = 255
_CONFIG_TIMEOUT_S = 60
# These take precedence over the user's config.
_OPTIONS = (
    *("StrictHostKeyChecking=yes", "NoHostAuthenticationForLocalhost=no", "BatchMode=yes"),
    *("ConnectTimeout=20", "ServerAliveInterval=15", "ServerAliveCountMax=8"),
    # All commands share one connection, which ends by itself if gpuyard is killed.
    *("ControlMaster=auto", "ControlPersist=60"),
    # Settings that are meant for interactive logins would break a script's input or output.
    *("RequestTTY=no", "RemoteCommand=none", "PermitLocalCommand=no", "ClearAllForwardings=yes"),
    "LogLevel=ERROR",
)
# By a phrase of ssh's message. The first that matches is used.
_REMEDIES = {
    "HAS CHANGED": "its host key differs from the one in known_hosts; find out why, then `ssh-keygen -R`",
    "host key is known": "its host key is not in known_hosts; check and add it, as a first `ssh` does",
    "UNPROTECTED PRIVATE KEY": "ssh ignores a key that other users can read; `chmod 600` it",
    "Permission denied (": "it refused the login; check the user and the key under [ssh], "
    "and give a key that has a passphrase to the SSH agent",
    "closed by remote host": CONNECTION_LOST,
}


@dataclass(frozen=True)
class Login:
    """The spec's `[ssh]` settings. What is None is left to the user's ssh config."""

    user: str | None = None
    port: int | None = None
    key: str | None = None
    known_hosts: str | None = None
    config: str | None = None


class SshTransport(Transport):
    """Reaches another machine. It connects when it is first used."""

    def __init__(self, target: Target, login: Login) -> None:
        if not shutil.which("ssh"):
            raise HostError("reaching other hosts needs `ssh`; install OpenSSH's client on this machine")
        for path in filter(None, (login.key, login.known_hosts, login.config)):
            if not os.path.isfile(path):
                raise HostError(f"{path} does not exist; check the SSH settings")
        super().__init__(target)
        self.login = login
        self._arguments = _arguments(target, login)
        self._socket_folder: TemporaryDirectory[str] | None = None

    def network_name(self) -> str | None:
        settings = run_process(["ssh", "-G", *self._arguments], [], _CONFIG_TIMEOUT_S).stdout
        found = re.search(r"(?m)^hostname (\S+)", settings)
        return found[1] if found else self.target.address

    def close(self) -> None:
        if self._socket_folder:
            command = self._ssh("-O", "exit")
            subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True, start_new_session=True)
            self._socket_folder.cleanup()
            self._socket_folder = None

    def _ssh(self, *options: str) -> list[str]:
        # TMPDIR may be too long for a socket's path.
        self._socket_folder = self._socket_folder or TemporaryDirectory(prefix="gpuyard-ssh-", dir="/tmp")
        return ["ssh", "-S", f"{self._socket_folder.name}/socket", *options, *self._arguments]

    def _execute(
        self, command: list[str], stdin: Iterable[bytes], timeout_s: float
    ) -> subprocess.CompletedProcess[str]:
        done = run_process([*self._ssh(), shlex.join(command)], stdin, timeout_s, detached=True)
        if done.returncode != _SSH_FAILED:
            return done
        self.close()
        if cause := done.stderr.strip().rpartition("\n")[2].removeprefix("ssh: "):
            remedies = (remedy for phrase, remedy in _REMEDIES.items() if phrase in done.stderr)
            raise HostLostError(next(remedies, f"can't reach it: {cause}; check that `ssh` to it works"))
        raise HostLostError(CONNECTION_LOST)


def open_transport(target: Target, login: Login) -> Transport:
    return SshTransport(target, login) if target.address else Transport(target)


def _arguments(target: Target, login: Login) -> list[str]:
    options = list(_OPTIONS)
    if login.key:
        options += [f"IdentityFile={_quoted(login.key)}", "IdentitiesOnly=yes"]
    if login.known_hosts:
        options.append(f"UserKnownHostsFile={_quoted(login.known_hosts)}")
    flags = {"-l": target.user or login.user, "-p": target.port or login.port, "-F": login.config}
    given = [word for flag, value in flags.items() if value for word in (flag, str(value))]
    return [*given, *(f"-o{option}" for option in options), "--", str(target.address)]


def _quoted(path: str) -> str:
    """Quote a path for ssh's config syntax, which splits at spaces and expands `%`."""
    return '"{}"'.format(path.translate(str.maketrans({"\\": "\\\\", '"': '\\"', "%": "%%"})))
