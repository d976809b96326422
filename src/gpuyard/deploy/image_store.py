"""Getting gpuyard's image to nodes that SSH does not reach: a pod of a public image serves it from a volume.

Nodes that a platform makes later, as it scales or upgrades a pool, pull it from there too.
"""

from collections.abc import Callable
from importlib.resources import files
from pathlib import Path
from typing import IO

from gpuyard.common.errors import GpuyardError
from gpuyard.common.json_types import Json
from gpuyard.deploy.helm import Release
from gpuyard.deploy.objects import NAMESPACE, wait_for
from gpuyard.deploy.store_objects import RELEASE, StoreObjects

# Below the ports of Services and of outgoing connections, and not a well-known one.
PORT = 28751
REPOSITORY = f"localhost:{PORT}/gpuyard"

_CHART = Path(__file__).with_name("image_chart")
_FOLDER = "/images"


def store_program() -> str:
    return (files("gpuyard.deploy") / "image_server.py").read_text(encoding="utf-8")


class ImageStore:
    def __init__(self, helm: Path, kubeconfig: Path, values: Json) -> None:
        self._release, self._objects = Release(helm, kubeconfig, RELEASE, NAMESPACE), StoreObjects(kubeconfig)
        self._values = values

    def owner(self) -> str | None:
        """Return the name of the spec that has installed it."""
        return str(latest.values.get("spec")) if (latest := self._release.latest()) else None

    def _is_current(self) -> bool:
        latest = self._release.latest()
        return bool(latest and (latest.status, latest.values) == ("deployed", self._values))

    def is_ready(self, tag: str) -> bool:
        return self._is_current() and self._has(tag)

    def install(self, tag: str, archive: Callable[[], Path], say: Callable[[str], None]) -> None:
        if not self._is_current():
            self._release.install(_CHART, self._values)
        wait_for(lambda: self._objects.pod_obstacle("store", "the store of gpuyard's image"), say)
        if not self._has(tag):
            say("sending gpuyard's image to the cluster")
            with archive().open("rb") as content:
                if failure := self._run("load", tag, content):
                    raise GpuyardError(f"the cluster did not take gpuyard's image: {failure}; try again")
        wait_for(lambda: self._objects.pod_obstacle("relay", "a node's way to that store"), say)

    def _has(self, tag: str) -> bool:
        return self._run("has", tag) is None

    def _run(self, command: str, tag: str, stdin: IO[bytes] | None = None) -> str | None:
        """Run the store's program beside it, and return why it failed, if it did."""
        words = ["python3", "-c", self._values["program"], command, _FOLDER, tag]
        return self._objects.try_in_store(words, stdin)

    def remove(self, say: Callable[[str], None]) -> None:
        # The release is what tells a later `down` that there is something to wait for, so it goes last.
        self._objects.delete_disk()
        wait_for(self._objects.disk_obstacle, say)
        self._release.uninstall()
