"""The file health.json, which keeps disabled GPUs and their faults between runs."""

import hashlib
import json
import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict, dataclass, field
from pathlib import Path

from gpuyard.common import paths
from gpuyard.common.files import reading_record, replace_file, updating
from gpuyard.common.json_types import Json
from gpuyard.hardware.inventory import Fault, Gpu
from gpuyard.health.repair_policy import Step
from gpuyard.health.repairs import Repairs

FORMAT_VERSION = 2
FILE_NAME = "health.json"
FAILED_CHECK = "FailedCheck"
RAS_ERRORS = "RasErrors"
# Any user can lock the folder, and must not be able to stop a server by that.
_LOCK_WAIT_S = 5


@dataclass(frozen=True)
class Disabled:
    """A GPU that an administrator has taken out of service."""

    address: str
    uuid: str | None
    reason: str
    since: str

    def is_about(self, gpu: Gpu) -> bool:
        """Match by UUID if there is one, so that the entry follows the card and not the slot."""
        return self.uuid == gpu.view.uuid if self.uuid and gpu.view.uuid else self.address == gpu.id


@dataclass
class LoggedXid:
    xid: int
    is_confirmed: bool = False
    """Whether a scan has shown a fault too. If so, a clean scan later proves a reset."""
    recovery: int = 0
    """The recovery action that the driver has asked for since."""


@dataclass
class Boot:
    """The part of the record that a reboot clears. Its tables are keyed by PCI address."""

    id: str | None = None
    log_position: int = -1
    """The kernel's messages up to this one have been handled."""
    seen: dict[str, str] = field(default_factory=dict)
    """The model of each GPU that has been present."""
    xids: dict[str, LoggedXid] = field(default_factory=dict)
    accepted: dict[str, list[str]] = field(default_factory=dict)
    """The faults that an administrator has overruled, by their text."""
    logged: dict[str, Fault] = field(default_factory=dict)
    """The faults from messages other than Xids."""
    nvlinks: dict[str, int] = field(default_factory=dict)
    """The most NVLinks that have joined each GPU to another."""
    ports: list[str] = field(default_factory=list)
    """The InfiniBand and RoCE ports that have been active. One that never was may have no cable."""
    failed_steps: dict[str, Step] = field(default_factory=dict)
    """The last step of a repair that has not cured the GPU."""

    def forget_cured(self, gpu: Gpu) -> None:
        """Drop what the log has said of a GPU before its reset, which leaves no line there."""
        self.xids.pop(gpu.id, None)
        if gpu.id in self.logged and self.logged[gpu.id].kind in (RAS_ERRORS, FAILED_CHECK):
            del self.logged[gpu.id]

    def accept_counters(self, gpu: Gpu) -> None:
        """amdgpu counts errors until it is unloaded. After a reset, only a higher count is a fault."""
        counts = [fault.text for fault in gpu.view.faults if fault.kind == RAS_ERRORS]
        self.accepted[gpu.id] = sorted({*self.accepted.get(gpu.id, ()), *counts})

    def skip_log_to(self, position: int) -> None:
        self.log_position = max(self.log_position, position)


@dataclass
class Record:
    disabled: list[Disabled] = field(default_factory=list)
    boot: Boot = field(default_factory=Boot)
    # The agent copies these from its settings, so that every command on the machine judges as it does.
    ignored_xids: list[int] = field(default_factory=list)
    fatal_xids: list[int] = field(default_factory=list)
    repairs: Repairs = field(default_factory=Repairs)


def state_folder(snapshot: str | None) -> Path:
    """Return the folder for state. Each snapshot has its own, so that none disables a real GPU."""
    folder = Path(os.environ.get("GPUYARD_STATE") or paths.STATE)
    if snapshot is None:
        return folder
    return folder / "simulated" / hashlib.sha256(bytes(paths.as_on_host(Path(snapshot)))).hexdigest()[:16]


def load(file: Path) -> Record:
    if not os.path.exists(file):
        return Record()
    remedy = "move it away, and disable again the GPUs that it names"
    with reading_record(file, FORMAT_VERSION, remedy) as stored:
        xids = {address: LoggedXid(**each) for address, each in stored["boot"]["xids"].items()}
        # Version 1 has no `logged`, `nvlinks`, `ports`, `recovery`, `failed_steps` or `repairs`.
        logged = {address: Fault(**each) for address, each in stored["boot"].get("logged", {}).items()}
        disabled = [Disabled(**each) for each in stored["disabled"]]
        return Record(
            disabled,
            Boot(**stored["boot"] | {"xids": xids, "logged": logged}),
            stored["ignored_xids"],
            stored["fatal_xids"],
            Repairs.from_json(stored["repairs"]) if "repairs" in stored else Repairs(),
        )


def save(file: Path, record: Record) -> None:
    write_for_all(file, FORMAT_VERSION, asdict(record))


def write_for_all(file: Path, version: int, content: Json) -> None:
    """Write a JSON file that every user's commands can read, whatever this process's umask is."""
    replace_file(file, json.dumps({"version": version, **content}, indent=2).encode())
    file.chmod(0o644)


@contextmanager
def locked(file: Path) -> Iterator[None]:
    """Keep other processes from changing the file's folder. A missing one is made, open to all readers."""
    for folder in reversed(file.parents):
        if not folder.exists():
            folder.mkdir(exist_ok=True)
            folder.chmod(0o755)
    with updating(file, _LOCK_WAIT_S):
        yield
