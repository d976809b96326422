"""The SSH login that gpuyard gives the VMs of a cluster."""

import subprocess
from functools import cached_property
from pathlib import Path

from gpuyard.common.errors import RefusedError
from gpuyard.common.files import read_text
from gpuyard.platforms.infrastructure import Resource
from gpuyard.platforms.pools import digest
from gpuyard.spec.schema import Ssh

KEY_TAG = "gpuyard-key"
"""It marks a VM of a cluster, and tells which key opens it."""


class SshKey:
    """The spec's own key, or else one that gpuyard makes and keeps in the cluster's folder."""

    def __init__(self, ssh: Ssh, folder: Path, is_in_use: bool) -> None:
        self.user, self.path = ssh.user or "gpuyard", Path(ssh.key or folder / "id_ed25519")
        self._is_given, self._is_in_use = bool(ssh.key), is_in_use

    @cached_property
    def public(self) -> str:
        """The public key, or nothing while the key is still to be made."""
        if not self.path.exists():
            if self._is_given:
                raise RefusedError(f"{self.path} does not exist; check the key under [ssh]")
            if self._is_in_use:
                raise RefusedError(
                    f"the VMs' SSH key is not on this machine; copy {self.path.parent} from the one on which "
                    "`up` ran, or name the key under [ssh]"
                )
            return ""
        # A key with a passphrase can't be read, but has its public half beside it.
        beside = Path(f"{self.path}.pub")
        return " ".join(
            (read_text(beside) if beside.exists() else _keygen("-y", "-f", self.path)).split()[:2]
        )

    @property
    def tag(self) -> str:
        return digest([self.user, self.public])

    def resources(self) -> list[Resource]:
        if self._is_given or self._is_in_use:
            return []
        return [Resource("SSH key", str(self.path), self.path.exists, self._create, lambda _: None)]

    def _create(self) -> None:
        self.path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        _keygen("-q", "-t", "ed25519", "-C", "gpuyard", "-f", self.path)


def _keygen(*arguments: str | Path) -> str:
    command = ["ssh-keygen", "-P" if "-y" in arguments else "-N", "", *map(str, arguments)]
    done = subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True, text=True)
    if done.returncode:
        raise RefusedError(f"ssh-keygen failed: {' '.join(done.stderr.split())}; check the key under [ssh]")
    return done.stdout
