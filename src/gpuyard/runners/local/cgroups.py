"""A cgroup for each attempt: it keeps the job off other GPUs, gives it its share, and loses no process.

The groups are outside the service's own, so that restarting the service leaves them alone.
"""

import ctypes
import hashlib
import logging
import os
import signal
import struct
from collections.abc import Collection
from contextlib import suppress
from pathlib import Path

from gpuyard.common.retry import Retrier
from gpuyard.common.units import MIB

log = logging.getLogger(__name__)

_MOUNT = Path("/sys/fs/cgroup")
_BPF_CALLS = {"x86_64": 321, "aarch64": 280, "riscv64": 280, "ppc64le": 361}
_PROG_LOAD, _PROG_ATTACH = 5, 8
_PROG_TYPE_CGROUP_DEVICE, _ATTACH_CGROUP_DEVICE, _ALLOW_MULTI, _CHARACTER_DEVICE = 15, 6, 2, 2
_LOAD_WORD, _AND, _MOVE, _JUMP_UNLESS, _EXIT = 0x61, 0x57, 0xB7, 0x55, 0x95
_LAUNCHERS = "launchers"
_EMPTYING_S = 1.0
_WEIGHT_PER_SLOT, _MOST_WEIGHT = 10, 10_000


class Cgroups:
    def __init__(self, mount: Path = _MOUNT) -> None:
        self._is_v2 = (mount / "cgroup.controllers").exists()
        self._root = mount / ("gpuyard" if self._is_v2 else "devices/gpuyard")
        self._root.mkdir(mode=0o755, exist_ok=True)
        if self._is_v2:
            (self._root / _LAUNCHERS).mkdir(mode=0o755, exist_ok=True)
        self.limits_memory = self._is_v2 and "memory" in (mount / "cgroup.controllers").read_text().split()
        if self.limits_memory:
            self._enable(mount, "memory")
        self._cpu_roots: dict[str, Path] = {}
        for controller in ("cpu", "cpuset"):
            try:
                self._cpu_roots[controller] = self._enable(mount, controller)
            except OSError as error:
                # For example, the kernel refuses `cpu` while real-time processes run.
                log.warning("the cgroup controller %s can't be used for jobs: %s", controller, error.strerror)

    def _enable(self, mount: Path, controller: str) -> Path:
        """Return the parent of the attempts' groups for this controller."""
        if self._is_v2:
            for folder in (mount, self._root):
                (folder / "cgroup.subtree_control").write_text(f"+{controller}")
            return self._root
        root = mount / controller / "gpuyard"
        root.mkdir(mode=0o755, exist_ok=True)
        if controller == "cpuset":
            _inherit(root, "cpuset.cpus", "cpuset.mems")
        return root

    def _folder(self, nonce: str, root: Path | None = None) -> Path:
        # Every user can list these, and the nonce must stay unknown until the job's folder in /tmp exists.
        return (root or self._root) / hashlib.sha256(nonce.encode()).hexdigest()[:16]

    def create(
        self, nonce: str, denied: Collection[int], memory_mib: int, slots: int, cores: Collection[int] | None
    ) -> tuple[list[str], list[str]]:
        """Make groups that may not open the `denied` devices.

        Returns the files by which to join them, and those by which a launcher leaves them again.
        """
        folders: list[Path] = []

        def group(root: Path) -> Path:
            if (folder := self._folder(nonce, root)) not in folders:
                folder.mkdir()
                # Programs read their own limits here.
                folder.chmod(0o755)
                folders.append(folder)
            return folder

        folder = group(self._root)
        if not self._is_v2:
            for device in denied:
                (folder / "devices.deny").write_text(f"c {os.major(device)}:{os.minor(device)} rwm")
        elif denied:
            _attach(folder, _device_filter(denied))
        if memory_mib and self.limits_memory:
            (folder / "memory.max").write_text(str(memory_mib * MIB))
            (folder / "memory.oom.group").write_text("1")
            if (folder / "memory.swap.max").exists():
                (folder / "memory.swap.max").write_text("0")
        if root := self._cpu_roots.get("cpu"):
            weight = min(max(slots, 1) * _WEIGHT_PER_SLOT, _MOST_WEIGHT)
            name, weight = ("cpu.weight", weight) if self._is_v2 else ("cpu.shares", 10 * weight)
            (group(root) / name).write_text(str(weight))
        if cores and (root := self._cpu_roots.get("cpuset")):
            (group(root) / "cpuset.cpus").write_text(",".join(map(str, sorted(cores))))
            if not self._is_v2:
                _inherit(group(root), "cpuset.mems")
        # With cgroup v2, only a group without children can hold processes.
        idle = [self._root / _LAUNCHERS] if self._is_v2 else [each.parent for each in folders]
        return [f"{each}/cgroup.procs" for each in folders], [f"{each}/cgroup.procs" for each in idle]

    def processes(self, nonce: str) -> list[int]:
        try:
            return list(map(int, (self._folder(nonce) / "cgroup.procs").read_text().split()))
        except OSError:
            return []

    def ran_out_of_memory(self, nonce: str) -> bool:
        try:
            events = dict(map(str.split, (self._folder(nonce) / "memory.events").read_text().splitlines()))
        except FileNotFoundError:
            return False
        return events["oom_kill"] != "0"

    def remove(self, nonce: str) -> None:
        """Kill what is left in the groups, and remove them. They are empty unless the shepherd has died."""
        for root in dict.fromkeys((self._root, *self._cpu_roots.values())):
            _remove(self._folder(nonce, root))


def _inherit(folder: Path, *names: str) -> None:
    """With cgroup v1, a new cpuset has neither cores nor memory."""
    for name in names:
        (folder / name).write_text((folder.parent / name).read_text())


def _remove(folder: Path) -> None:
    for _ in Retrier(_EMPTYING_S, first_pause_s=0.001):
        with suppress(OSError):
            for pid in (folder / "cgroup.procs").read_text().split():
                with suppress(ProcessLookupError):
                    os.kill(int(pid), signal.SIGKILL)
            folder.rmdir()
        if not folder.exists():
            return


def _device_filter(denied: Collection[int]) -> bytes:
    """Assemble a BPF program that denies these devices. It is given three words: kind, major and minor."""

    def step(code: int, target: int = 0, source: int = 0, offset: int = 0, value: int = 0) -> bytes:
        return struct.pack("<BBhi", code, source << 4 | target, offset, value)

    kind, major, minor = 2, 3, 4
    steps = [
        step(_LOAD_WORD, register, 1, offset) for register, offset in ((kind, 0), (major, 4), (minor, 8))
    ]
    steps.append(step(_AND, kind, value=0xFFFF))
    for device in denied:
        steps += [
            step(_JUMP_UNLESS, kind, offset=4, value=_CHARACTER_DEVICE),
            step(_JUMP_UNLESS, major, offset=3, value=os.major(device)),
            step(_JUMP_UNLESS, minor, offset=2, value=os.minor(device)),
            step(_MOVE, value=0),
            step(_EXIT),
        ]
    return b"".join([*steps, step(_MOVE, value=1), step(_EXIT)])


def _attach(folder: Path, program: bytes) -> None:
    code, licence = ctypes.create_string_buffer(program), ctypes.create_string_buffer(b"Apache-2.0")
    addresses = map(ctypes.addressof, (code, licence))
    loaded = _bpf(_PROG_LOAD, struct.pack("IIQQ", _PROG_TYPE_CGROUP_DEVICE, len(program) // 8, *addresses))
    try:
        group = os.open(folder, os.O_RDONLY | os.O_DIRECTORY)
        try:
            _bpf(_PROG_ATTACH, struct.pack("IIII", group, loaded, _ATTACH_CGROUP_DEVICE, _ALLOW_MULTI))
        finally:
            os.close(group)
    finally:
        os.close(loaded)


def _bpf(command: int, attributes: bytes) -> int:
    call = _BPF_CALLS.get(os.uname().machine, -1)
    result = int(ctypes.CDLL(None, use_errno=True).syscall(call, command, attributes, len(attributes)))
    if result < 0:
        number = ctypes.get_errno()
        raise OSError(number, f"the kernel refused the device filter ({os.strerror(number)})")
    return result
