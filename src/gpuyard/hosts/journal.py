"""The record that a host keeps of the steps that were run on it. scripts/journal.sh writes it."""

import posixpath
from collections.abc import Iterable
from dataclasses import dataclass

from pydantic import BaseModel, field_validator

from gpuyard.common import paths
from gpuyard.common.files import parsing_record
from gpuyard.common.json_types import Json
from gpuyard.hardware.snapshot.tree import FileTree, decode
from gpuyard.hosts.scripts import Call
from gpuyard.hosts.survey.manifest import matches, read
from gpuyard.spec.schema import Use

VERSION = 2
RESTORE_PACKAGES = "restore-packages"
CLUSTER_SETTINGS = "cluster"
"""In place of a digest, marks the steps that made the host a node."""

# The shell function that performs each action. Hosts store an action's name and arguments, so those must
# keep their meaning. The functions are free to change.
FUNCTIONS = {
    "enable-service": "enable_unit",
    "disable-service": "disable_unit",
    "restart-service": "restart_unit",
    "reload-services": "reload_units",
    "release-packages": "release_packages",
    RESTORE_PACKAGES: "restore_packages",
    "select-stream": "select_stream",
    "remove-file": "remove_file",
    "rebuild-initramfs": "rebuild_initramfs",
    "update-grub": "update_grub",
    "boot-kernel": "boot_kernel",
    "add-kernel-arguments": "add_kernel_arguments",
    "remove-kernel-arguments": "remove_kernel_arguments",
    "unbind-vfio": "vfio_release",
    "disable-virtual-functions": "disable_functions",
    "create-vgpu": "vgpu_create",
    "remove-vgpu": "vgpu_remove",
    "set-ecc": "set_ecc",
    "set-mig": "mig_set",
    "set-amd-partition": "amd_partition",
    "reset-node": "reset_node",
    "remove-pod-network": "remove_pod_network",
    "remove-images": "remove_images",
    "remove-etcd-backups": "remove_etcd_backups",
}
# Version 1 stored the function, the program or grubby's option. When a function is renamed, its old name
# must be added here.
_VERSION_1_COMMANDS = {function: name for name, function in FUNCTIONS.items()} | {
    "rm": "remove-file",
    "--args": "add-kernel-arguments",
    "--remove-args": "remove-kernel-arguments",
}


class Action(BaseModel, frozen=True):
    """One thing that is done to take a step back."""

    name: str
    arguments: tuple[str, ...]

    @field_validator("name")
    @classmethod
    def _check_name(cls, name: str) -> str:
        if name not in FUNCTIONS:
            raise ValueError(f"there is no action {name}")
        return name


def action(name: str, *arguments: str) -> Action:
    return Action(name=name, arguments=arguments)


def calls_for(actions: Iterable[Action]) -> tuple[Call, ...]:
    return tuple((FUNCTIONS[each.name], *each.arguments) for each in actions)


class Undo(BaseModel, frozen=True):
    """How a step is taken back: `before` is done, then its files are restored, then `after` is done."""

    before: tuple[Action, ...] = ()
    after: tuple[Action, ...] = ()
    stays: str | None = None
    """What can't be taken back."""
    disrupts: bool = False
    needs_reboot: bool = False

    def extended_by(self, later: "Undo") -> "Undo":
        """Return the undo of a resumed step. The `later` try saw a half-changed host, so this one leads."""
        added = tuple(each for each in later.before if each not in self.before)
        return self.model_copy(update={"before": added + self.before})


class StepRecord(BaseModel, frozen=True):
    """The content of an entry's step.json."""

    version: int = VERSION
    key: str
    title: str
    use: Use
    settings: str
    """A digest of the pool's settings. Consecutive steps that share it are undone together."""
    files: tuple[str, ...] = ()
    undo: Undo = Undo()


@dataclass(frozen=True)
class JournalEntry:
    number: str
    record: StepRecord
    is_done: bool


def read_journal(tree: FileTree) -> list[JournalEntry]:
    """Read a host's journal, oldest entry first. Older versions are migrated in memory only."""
    entries = []
    for path in matches(tree, f"{paths.JOURNAL}/*/step.json"):
        folder, remedy = posixpath.dirname(path), "move that folder away to go on without it"
        with parsing_record(decode(read(tree, path) or b""), f"/{path}", VERSION, remedy) as stored:
            record = StepRecord.model_validate(_from_version_1(stored) if stored["version"] == 1 else stored)
        is_done = read(tree, f"{folder}/done") is not None
        entries.append(JournalEntry(posixpath.basename(folder), record, is_done))
    return entries


def _from_version_1(stored: Json) -> Json:
    undo = stored["undo"]
    actions = {when: [_version_1_action(*command) for command in undo[when]] for when in ("before", "after")}
    return stored | {"version": VERSION, "undo": undo | actions}


def _version_1_action(command: str, *arguments: str) -> Action:
    if command == "grubby":  # grubby --update-kernel=ALL --args=WORDS
        option, _, words = arguments[1].partition("=")
        return action(_VERSION_1_COMMANDS[option], words)
    if command == "rm":  # rm -f PATH
        arguments = arguments[1:]
    return action(_VERSION_1_COMMANDS[command], *arguments)
