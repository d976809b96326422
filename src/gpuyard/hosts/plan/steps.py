"""A plan: the steps that one host needs, each with its reason."""

import difflib
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from pathlib import Path

from gpuyard.catalog.systems import System
from gpuyard.common.text import redacted
from gpuyard.hosts.journal import Undo
from gpuyard.hosts.plan.context import PoolContext
from gpuyard.hosts.plan.package_managers import PACKAGE_MANAGERS, Repository
from gpuyard.hosts.scripts import BOOT_CALLS, Call
from gpuyard.hosts.survey.facts import Facts
from gpuyard.hosts.survey.holders import GPU_NODES
from gpuyard.hosts.survey.redaction import without_credentials, without_mirrors

CONTAINERD = "containerd"
DRIVER = "driver"
KERNEL, KEEP_KERNEL = "kernel", "keep-kernel"
RUNTIME = "runtime"
VERIFY = "verify"


@dataclass(frozen=True)
class FileChange:
    """A change to one file. `old` or `new` is None where the file does not exist."""

    path: str
    old: str | None
    new: str | None
    mode: str = "644"
    shown: Callable[[str], str] = field(default=without_credentials, compare=False)
    """Gives the part of the text that a diff may show. A file that is not gpuyard's own needs its own."""
    is_boilerplate: bool = False
    """It is gpuyard's own program or record, so a printed plan names it and leaves out its text."""

    def diff(self) -> str:
        texts = ((text or "").rpartition(f"{BOOT_CALLS}\n")[2] for text in (self.old, self.new))
        old, new = (self.shown(text).splitlines() for text in texts)
        source, target = (self.path if text is not None else "/dev/null" for text in (self.old, self.new))
        return "\n".join(difflib.unified_diff(old, new, source, target, n=2, lineterm=""))


@dataclass(frozen=True)
class Upload:
    """A file of this machine that a step needs on the host."""

    destination: str
    source: Callable[[], Path] = field(compare=False)
    """Called only when the step runs, so that a plan downloads nothing."""


@dataclass(frozen=True)
class Step:
    key: str
    title: str
    reason: str
    files: tuple[FileChange, ...] = ()
    calls: tuple[Call, ...] = ()
    undo: Undo = field(default_factory=Undo)
    needs_reboot: bool = False
    """It takes effect at the next boot."""
    disrupts: bool = False
    """Work that runs on the GPUs has to end first."""
    nodes: tuple[str, ...] = GPU_NODES
    """Globs for the device nodes of the GPUs that it disrupts."""
    is_live: bool = False
    """It acts on running hardware, so it waits for a reboot that is due, and a chroot has no use for it."""
    is_surveyed_after: bool = False
    """It changes the hardware, so the host is surveyed again before later live steps are planned."""
    rolls_back: bool = False
    """If it fails, it is undone at once."""
    on_failure: tuple[Call, ...] = ()
    """If it fails, its files are restored and these run, but it still counts as unfinished."""
    if_unavailable: str | None = None
    """The remedy if its packages can't be installed, where there is a likely cause."""
    is_deferred: bool = False
    """It is only a preview, and is planned again once the steps before it have taken effect."""
    uploads: tuple[Upload, ...] = ()
    """They are on the host before its calls run."""
    package_index: str | None = field(default=None, compare=False, repr=False)
    """If its packages come from a bundle, apt's index of them."""
    is_for_cluster: bool = False
    """It makes the host a node, so `down` takes it back, and `undo` does not."""
    entry: str | None = None
    """For a step of `undo`, the journal's entry that it takes back."""

    def to_json(self) -> dict[str, object]:
        return {
            "key": self.key,
            "title": redacted(self.title),
            "reason": redacted(self.reason),
            "needs_reboot": self.needs_reboot,
            "disrupts": self.disrupts,
            "later": self.is_deferred,
            "files": [{"path": change.path, "diff": change.diff()} for change in self.files],
            "calls": [[redacted(word) for word in call] for call in self.calls],
            "stays": self.undo.stays,
        }


@dataclass
class HostPlan:
    steps: list[Step] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    refusals: list[str] = field(default_factory=list)
    """With any of these, nothing is changed."""
    reboot_due: list[str] = field(default_factory=list)
    """Why earlier steps still wait for a reboot."""
    repositories: list[Repository] = field(default_factory=list)
    """The vendors' repositories that its packages come from, whether or not the host has them yet."""

    @property
    def needs_reboot(self) -> bool:
        return bool(self.reboot_due) or any(step.needs_reboot for step in self.steps)

    @property
    def is_empty(self) -> bool:
        return not (self.steps or self.reboot_due)

    def step(self, key: str) -> Step | None:
        return next((step for step in self.steps if step.key == key), None)


Planner = Callable[[Facts], HostPlan]


class PlanDraft:
    """A plan that the planners are still adding to, with everything that they decide from."""

    def __init__(self, facts: Facts, system: System, context: PoolContext) -> None:
        self.facts, self.system, self.context, self.pool = facts, system, context, context.pool
        self.packages = PACKAGE_MANAGERS[system.id]
        self.plan = HostPlan(reboot_due=facts.reboot_reasons)
        self.at_boot: list[Call] = []
        self.defers_the_rest = False
        """Set once a step needs a file that an earlier one installs. It and all after it are previews."""

    @property
    def will_change_hardware(self) -> bool:
        """Whether a step or a reboot that is planned so far will change the running hardware."""
        return self.plan.needs_reboot or any(step.is_surveyed_after for step in self.plan.steps)

    def file(self, path: str, content: str | None, mode: str = "644") -> FileChange:
        return FileChange(path, self.facts.content(path), content, mode)

    def add(self, step: Step, needed: bool = False) -> bool:
        """Add the step if it is needed, changes a file or is unfinished. Return whether the plan has it."""
        if self.plan.step(step.key):
            return True
        files = tuple(filter(self._is_change, step.files))
        if step.is_live and self.facts.is_chroot:
            return False
        if not (needed or files):
            if not self.facts.is_unfinished(step.key):
                return False
            step = replace(step, reason="an earlier apply did not finish it")
        if self.facts.is_chroot:
            step = replace(step, needs_reboot=False, disrupts=False)
        is_deferred = self.defers_the_rest or (step.is_live and self.will_change_hardware)
        self.plan.steps.append(replace(step, files=files, is_deferred=is_deferred))
        return True

    def note(self, text: str) -> None:
        if text not in self.plan.notes:
            self.plan.notes.append(text)

    def _is_change(self, file: FileChange) -> bool:
        # A saved snapshot holds its files without their secrets.
        if file.old and file.new and not self.facts.is_live:
            return without_mirrors(file.old) != without_mirrors(file.new)
        return file.old != file.new
