"""Planning `undo` from a host's journal."""

from itertools import takewhile

from gpuyard.common.errors import GpuyardError
from gpuyard.common.text import listed
from gpuyard.hosts.journal import CLUSTER_SETTINGS, RESTORE_PACKAGES, JournalEntry, calls_for
from gpuyard.hosts.plan.fabric import FABRIC
from gpuyard.hosts.plan.steps import CONTAINERD, DRIVER, KEEP_KERNEL, KERNEL, VERIFY, HostPlan, Planner, Step
from gpuyard.hosts.survey.facts import Facts


def undo_planner(at_start: Facts, everything: bool) -> Planner:
    """Return a planner that takes back the steps for the latest settings, or all steps.

    The steps are chosen once, or a later round would go on to the settings before them.
    """
    try:
        entries = _undoable(at_start.journal)[::-1]
    except GpuyardError as error:
        refused = HostPlan(refusals=[str(error)])
        return lambda _: refused
    latest = takewhile(lambda entry: entry.record.settings == entries[0].record.settings, entries)
    chosen = entries if everything else list(latest)
    notes = [f"can't be taken back: {each.record.undo.stays}" for each in chosen if each.record.undo.stays]
    if len(chosen) < len(entries):
        notes.append("what was applied for earlier settings stays; --all takes that back too")
    return _planner(chosen, notes)


def _undoable(journal: list[JournalEntry]) -> list[JournalEntry]:
    """Leave out what a node needs to stay in its cluster."""
    others = [entry for entry in journal if entry.record.settings != CLUSTER_SETTINGS]
    return [entry for entry in others if entry.record.key != CONTAINERD or len(others) == len(journal)]


def leaving_planner(at_start: Facts) -> Planner:
    """Return a planner that takes back the steps that made the host a node."""
    chosen = [entry for entry in at_start.journal[::-1] if entry.record.settings == CLUSTER_SETTINGS]
    # A reboot that the driver waits for is not this plan's concern.
    return lambda facts: HostPlan([_step(entry, facts) for entry in chosen if entry in facts.journal])


def unverified_entries(facts: Facts) -> list[JournalEntry]:
    """List the steps since a kernel last ran on each GPU, newest first."""
    newest_first = reversed(facts.journal)
    return list(takewhile(lambda entry: not (entry.record.key == VERIFY and entry.is_done), newest_first))


def rollback_planner(facts: Facts) -> Planner | None:
    """Return a planner that takes back an unverified driver or kernel, if that can be done."""
    keys = (DRIVER, FABRIC, "hold", KERNEL, KEEP_KERNEL)
    chosen = [entry for entry in unverified_entries(facts) if entry.record.key in keys]
    drivers = [entry for entry in chosen if entry.record.key in (DRIVER, KERNEL)]
    if not drivers or not all(each.record.key == KERNEL or _can_downgrade(each) for each in drivers):
        return None
    return _planner([entry for entry in chosen if entry.number >= drivers[-1].number], [])


def _can_downgrade(entry: JournalEntry) -> bool:
    return any(each.name == RESTORE_PACKAGES for each in entry.record.undo.after)


def _planner(chosen: list[JournalEntry], notes: list[str]) -> Planner:
    def plan(facts: Facts) -> HostPlan:
        steps = [_step(entry, facts) for entry in chosen if entry in facts.journal]
        return HostPlan(steps, list(dict.fromkeys(notes)), reboot_due=facts.reboot_reasons)

    return plan


def _step(entry: JournalEntry, facts: Facts) -> Step:
    record, undo = entry.record, entry.record.undo
    restored = [*record.files, *(["the earlier driver's packages"] if _can_downgrade(entry) else [])]
    return Step(
        record.key,
        f"Undo: {record.title}",
        f"restores {listed(restored)}" if restored else "",
        calls=calls_for(undo.before + undo.after),
        undo=undo,
        needs_reboot=undo.needs_reboot and not facts.is_chroot,
        disrupts=undo.disrupts and not facts.is_chroot,
        entry=entry.number,
    )
