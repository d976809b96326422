"""One Helm release. Helm is never asked to wait, so a release is pending for only a moment."""

import json
import os
import subprocess
from datetime import UTC, datetime
from pathlib import Path
from typing import NamedTuple

from gpuyard.common.errors import GpuyardError
from gpuyard.common.json_types import Json
from gpuyard.common.retry import Retrier

_TIMEOUT_S = 300
_LONGEST_PENDING_S = 30


class HelmError(GpuyardError):
    """Helm failed."""


class Revision(NamedTuple):
    status: str
    values: Json
    age_s: float
    last_good: int | None

    @property
    def is_interrupted(self) -> bool:
        return self.status.startswith("pending") or self.status.startswith("uninstall")


class Release:
    def __init__(self, program: Path, kubeconfig: Path, name: str, namespace: str) -> None:
        self._command = [str(program), f"--kubeconfig={kubeconfig}", f"--namespace={namespace}"]
        self._name = name

    def latest(self) -> Revision | None:
        try:
            history = json.loads(self._run("history", self._name, "--output=json"))
        except HelmError as error:
            if "release: not found" in str(error):
                return None
            raise
        good = (each["revision"] for each in history if each["status"] in ("deployed", "superseded"))
        values = json.loads(self._run("get", "values", self._name, "--output=json")) or {}
        age = datetime.now(UTC) - datetime.fromisoformat(history[-1]["updated"])
        return Revision(history[-1]["status"], values, age.total_seconds(), max(good, default=None))

    def install(self, chart: Path, values: Json) -> None:
        """Install or upgrade the release, after any run that was interrupted."""
        self._clear_interruption()
        options = ("--install", "--create-namespace", "--reset-values", "--force-conflicts", "--values=-")
        self._run("upgrade", self._name, str(chart), *options, stdin=json.dumps(values))

    def uninstall(self) -> None:
        self._run("uninstall", self._name, "--ignore-not-found")

    def _clear_interruption(self) -> None:
        # Another run may still be at work.
        for _ in Retrier(_LONGEST_PENDING_S, longest_pause_s=2):
            if not ((latest := self.latest()) and latest.is_interrupted):
                return
            if latest.age_s > _LONGEST_PENDING_S:
                break
        if latest and latest.last_good and latest.status.startswith("pending"):
            self._run("rollback", self._name, str(latest.last_good), "--force-conflicts")
        else:
            self.uninstall()

    def _run(self, *arguments: str, stdin: str = "") -> str:
        # HELM_KUBECONTEXT and its like would lead to another cluster.
        environment = {name: value for name, value in os.environ.items() if not name.startswith("HELM_")}
        try:
            done = subprocess.run(
                [*self._command, *arguments],
                input=stdin,
                env=environment,
                capture_output=True,
                encoding="utf-8",
                errors="replace",
                timeout=_TIMEOUT_S,
            )
        except subprocess.TimeoutExpired:
            raise HelmError(f"Helm did not finish within {_TIMEOUT_S} s; check the cluster") from None
        if done.returncode:
            reason = " ".join((done.stderr.partition("Error: ")[2] or done.stderr).split())
            raise HelmError(f"`helm {arguments[0]}` failed: {reason}")
        return done.stdout
