"""What this machine keeps of a platform's cluster: its kubeconfig, and the spec that was last applied."""

import json
import os
import shutil
from pathlib import Path

import tomlkit

from gpuyard.common.errors import RefusedError
from gpuyard.common.files import replace_file
from gpuyard.common.json_types import Json
from gpuyard.spec.load import check_file
from gpuyard.spec.schema import ClusterSpec


class ClusterRecord:
    """The spec is one of hosts where the machines are VMs, so `doctor` and `verify` take it too."""

    def __init__(self, folder: Path) -> None:
        self.kubeconfig, self.spec_file, self._folder = folder / "kubeconfig", folder / "applied.toml", folder

    def exists(self) -> bool:
        return self.spec_file.exists()

    def read(self) -> ClusterSpec | None:
        if not self.exists():
            return None
        checked = check_file(self.spec_file)
        if not checked.spec:
            problem = next(each for each in checked.problems if not each.is_warning)
            raise RefusedError(
                f"{self.spec_file} can't be used ({problem}); delete it, and `up` writes it again"
            )
        return checked.spec

    def write(self, document: Json) -> None:
        # TOML's writer takes no Decimal, as which a spec holds its numbers.
        plain = json.loads(json.dumps({"version": 1, **document}, default=float))
        self._write_private(self.spec_file, tomlkit.dumps(plain))

    def write_kubeconfig(self, text: str) -> None:
        self._write_private(self.kubeconfig, text)

    def _write_private(self, path: Path, text: str) -> None:
        self._folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        replace_file(path, text.encode())
        os.chmod(path, 0o600)

    def forget_cluster(self) -> None:
        """Keep only the SSH key, which tells a `down` that was interrupted that the VMs were made here."""
        self.spec_file.unlink(missing_ok=True)
        self.kubeconfig.unlink(missing_ok=True)

    def delete(self) -> None:
        shutil.rmtree(self._folder, ignore_errors=True)
