"""A cgroup for each attempt: it keeps the job off other GPUs, gives it its share, and loses no process.

The groups are outside the service's own, so that restarting the service leaves them alone.
"""

import ctypes
import errno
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
from gpuyard.runners.local.shepherd.kernel import write_file
from gpuyard.runners.local.shepherd.processes import signal_each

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
        self._root = f"{mount}/gpuyard" if self._is_v2 else f"{mount}/devices/gpuyard"
        """Paths are text where they serve every task, since `Path` objects are slow to make."""
        Path(self._root).mkdir(mode=0o755, exist_ok=True)
        if self._is_v2:
            Path(self._root, _LAUNCHERS).mkdir(mode=0o755, exist_ok=True)
        self.limits_memory = self._is_v2 and "memory" in (mount / "cgroup.controllers").read_text().split()
        if self.limits_memory:
            self._enable(mount, "memory")
        self._cpu_roots: dict[str, str] = {}
        for controller in ("cpu", "cpuset"):
            try:
                self._cpu_roots[controller] = self._enable(mount, controller)
            except OSError as error:
                # For example, the kernel refuses `cpu` while real-time processes run.
                log.warning("the cgroup controller %s can't be used for jobs: %s", controller, error.strerror)

    def _enable(self, mount: Path, controller: str) -> str:
        """Return the parent of the attempts' groups for this controller."""
        if self._is_v2:
            for folder in (mount, Path(self._root)):
                (folder / "cgroup.subtree_control").write_text(f"+{controller}")
            return self._root
        root = mount / controller / "gpuyard"
        root.mkdir(mode=0o755, exist_ok=True)
        if controller == "cpuset":
            _inherit(root, "cpuset.cpus", "cpuset.mems")
        return str(root)

    def _folder(self, nonce: str) -> str:
        return f"{self._root}/{_name(nonce)}"

    def create(
        self, nonce: str, denied: Collection[int], memory_mib: int, slots: int, cores: Collection[int] | None
    ) -> tuple[list[str], list[str]]:
        """Make groups that may not open the `denied` devices.

        Returns the files by which to join them, and those by which a launcher leaves them again.
        """
        name, groups = _name(nonce), dict[str, str]()

        def group(root: str) -> str:
            if root not in groups:
                os.mkdir(groups.setdefault(root, f"{root}/{name}"))
                # Programs read their own limits here.
                os.chmod(groups[root], 0o755)
            return groups[root]

        folder = group(self._root)
        if not self._is_v2:
            for device in denied:
                write_file(f"{folder}/devices.deny", f"c {os.major(device)}:{os.minor(device)} rwm")
        elif denied:
            _attach(folder, _device_filter(denied))
        if memory_mib and self.limits_memory:
            write_file(f"{folder}/memory.max", str(memory_mib * MIB))
            write_file(f"{folder}/memory.oom.group", "1")
            with suppress(FileNotFoundError):
                write_file(f"{folder}/memory.swap.max", "0")
        if root := self._cpu_roots.get("cpu"):
            weight = min(max(slots, 1) * _WEIGHT_PER_SLOT, _MOST_WEIGHT)
            setting, weight = ("cpu.weight", weight) if self._is_v2 else ("cpu.shares", 10 * weight)
            write_file(f"{group(root)}/{setting}", str(weight))
        if cores and (root := self._cpu_roots.get("cpuset")):
            write_file(f"{group(root)}/cpuset.cpus", ",".join(map(str, sorted(cores))))
            if not self._is_v2:
                _inherit(Path(group(root)), "cpuset.mems")
        # With cgroup v2, only a group without children can hold processes.
        idle = [f"{self._root}/{_LAUNCHERS}"] if self._is_v2 else groups
        return [f"{each}/cgroup.procs" for each in groups.values()], [f"{each}/cgroup.procs" for each in idle]

    def processes(self, nonce: str) -> list[int]:
        return _processes(self._folder(nonce))

    def ran_out_of_memory(self, nonce: str) -> bool:
        if not self.limits_memory:
            return False
        try:
            with open(f"{self._folder(nonce)}/memory.events", "rb", buffering=0) as events:
                return dict(map(bytes.split, events.read().splitlines()))[b"oom_kill"] != b"0"
        except FileNotFoundError:
            return False

    def remove(self, nonce: str) -> None:
        """Kill what is left in the groups, and remove them. They are empty unless the shepherd has died."""
        name = _name(nonce)
        for root in {self._root, *self._cpu_roots.values()}:
            if not _remove(folder := f"{root}/{name}"):
                _empty_and_remove(folder)


def _name(nonce: str) -> str:
    # Every user can list the groups, and the nonce must stay unknown until the job's folder in /tmp exists.
    return hashlib.sha256(nonce.encode()).hexdigest()[:16]


def _inherit(folder: Path, *names: str) -> None:
    """With cgroup v1, a new cpuset has neither cores nor memory."""
    for name in names:
        (folder / name).write_text((folder.parent / name).read_text())


def _processes(folder: str) -> list[int]:
    try:
        return list(map(int, Path(folder, "cgroup.procs").read_text().split()))
    except OSError:
        return []


def _remove(folder: str) -> bool:
    """Returns whether the group is gone. The kernel keeps one that has processes."""
    try:
        os.rmdir(folder)
    except OSError as error:
        return error.errno == errno.ENOENT
    return True


def _empty_and_remove(folder: str) -> None:
    for _ in Retrier(_EMPTYING_S, first_pause_s=0.001):
        signal_each(_processes(folder), signal.SIGKILL)
        if _remove(folder):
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


def _attach(folder: str, program: bytes) -> None:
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
