"""The outside programs that the tests drive, and where each is kept."""

import hashlib
import os
import platform
import subprocess
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from shutil import which

from tests.tools.system_packages import missing_program

TESTS = Path(__file__).resolve().parents[1]
# Outside the checkout, so that clones share one download.
CACHE = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "gpuyard-tests")
# The earlier release whose files, servers and agents this one has to work with.
RELEASE = "07b408ba776a1e13da3482f87e921e0054d1f2b0"


@dataclass(frozen=True)
class Tool:
    """A folder that `script FOLDER ARGUMENT...` fills. Paths are relative to `tests`."""

    name: str
    script: str
    arguments: tuple[str, ...] = ()
    # The other files that the script reads.
    inputs: tuple[str, ...] = ()
    # Each says what this machine lacks, or returns None.
    checks: tuple[Callable[[], str | None], ...] = ()
    uses_conda: bool = False

    @property
    def folder(self):
        """Named by all that goes into it, so that a change fills a new one."""
        parts = [(TESTS / file).read_text() for file in (self.script, *self.inputs)]
        parts += [*self.arguments, CONDA.folder.name if self.uses_conda else ""]
        return CACHE / f"{self.name}-{hashlib.sha256(repr(parts).encode()).hexdigest()[:12]}"

    @property
    def stamp(self):
        """Exists once the folder is complete."""
        return self.folder.with_suffix(".complete")

    def obstacle(self):
        """Why it can't be prepared on this machine, or None."""
        checks = (*(CONDA.checks if self.uses_conda else ()), *self.checks)
        return next(filter(None, (check() for check in checks)), None)


def _linux_on_x86():
    if (platform.system(), platform.machine()) != ("Linux", "x86_64"):
        return "needs Linux on x86-64"
    return None


def _micromamba():
    return None if which("micromamba") else "needs micromamba: put it on PATH, then run `make test-tools`"


def _debian_12():
    system = platform.freedesktop_os_release() if platform.system() == "Linux" else {}
    return None if system.get("VERSION_CODENAME") == "bookworm" else "needs Debian 12"


@cache
def missing_root():
    """Root in an ordinary container is not enough."""
    command = ["unshare", "--mount", "--net", "true"]
    if (
        os.geteuid() == 0
        and which("unshare")
        and subprocess.run(command, capture_output=True).returncode == 0
    ):
        return None
    return "needs root, with the right to make namespaces: run `make test` as root"


def missing_history():
    command = ["git", "-C", TESTS, "cat-file", "-e", RELEASE]
    if which("git") and subprocess.run(command, capture_output=True).returncode == 0:
        return None
    return f"needs commit {RELEASE[:7]} of the git history: in a shallow clone, run `git fetch --unshallow`"


_BUILDS_A_ROOT = (_debian_12, missing_root, lambda: missing_program("mmdebstrap"))

CONDA = Tool("conda", "tools/conda.sh", inputs=("tools/conda.lock",), checks=(_linux_on_x86, _micromamba))
LAB = Tool("lab", "tools/lab.sh", inputs=("tools/debian.sh",), checks=(_debian_12,), uses_conda=True)
POSTGRESQL = Tool(
    "postgresql", "tools/postgresql.sh", inputs=("tools/debian.sh",), checks=(_linux_on_x86, _debian_12)
)
CLIENTS = Tool(
    "clients", "tools/venv.sh", ("tools/clients.lock",), inputs=("tools/clients.lock",), uses_conda=True
)
NOVA = Tool("nova", "tools/nova.sh", inputs=("tools/venv.sh", "tools/nova.lock"), uses_conda=True)
EARLIER_RELEASE = Tool(
    "release",
    "tools/release.sh",
    (RELEASE,),
    inputs=("tools/venv.sh",),
    checks=(missing_history, _debian_12, lambda: missing_program("/usr/bin/python3")),
)
BASE_IMAGE = Tool(
    "base-image", "tools/base-image.sh", inputs=("tools/debian.sh",), checks=(_debian_12, missing_root)
)
HOST_ROOT = Tool(
    "host",
    "hosts/build-root.sh",
    ("containerd", "python3"),
    inputs=("tools/debian.sh",),
    checks=_BUILDS_A_ROOT,
)
GUEST = Tool(
    "guest",
    "vm/build.sh",
    inputs=("vm/cards.c", "hosts/build-root.sh", "tools/debian.sh"),
    checks=(*_BUILDS_A_ROOT, lambda: missing_program("qemu-system-x86_64", "qemu-img", "sfdisk", "mke2fs")),
)
PEER_ROOT = Tool(
    "peers",
    "benchmarks/peers/build.sh",
    inputs=("hosts/build-root.sh", "tools/debian.sh"),
    checks=_BUILDS_A_ROOT,
)
HYPERQUEUE = Tool(
    "hyperqueue",
    "tools/venv.sh",
    ("tools/hyperqueue.lock",),
    inputs=("tools/hyperqueue.lock",),
    uses_conda=True,
)
PROMTOOL = Tool("promtool", "tools/promtool.sh", inputs=("tools/debian.sh",), checks=(_debian_12,))
RANKS = Tool("ranks", "tools/ranks.sh", inputs=("tools/ranks.lock",), checks=CONDA.checks)
COREDNS, OLDER_KUBERNETES = (
    Tool(name, "tools/conda-lock.sh", (f"tools/{name}.lock",), (f"tools/{name}.lock",), CONDA.checks)
    for name in ("coredns", "older-kubernetes")
)
CLUSTER_KERNEL = Tool(
    "cluster-kernel", "tools/cluster-kernel.sh", inputs=("tools/debian.sh",), checks=(_debian_12,)
)
CLUSTER_HOST = Tool(
    "cluster-host", "tools/cluster-host.sh", inputs=("tools/debian.sh",), checks=_BUILDS_A_ROOT
)

# The slowest come first.
FOR_MAKE_TEST = (
    *(HOST_ROOT, CLUSTER_HOST, CONDA, NOVA, CLIENTS, EARLIER_RELEASE, LAB),
    *(BASE_IMAGE, PROMTOOL, POSTGRESQL, COREDNS),
)
TOOLS = {
    tool.name: tool
    for tool in (*FOR_MAKE_TEST, GUEST, PEER_ROOT, HYPERQUEUE, RANKS, OLDER_KUBERNETES, CLUSTER_KERNEL)
}
