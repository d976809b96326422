"""Steps that install gpuyard's own programs and systemd units on a node."""

from collections.abc import Mapping
from dataclasses import replace

from gpuyard.hosts.journal import Undo, action
from gpuyard.hosts.plan.package_managers import OWN_FILE
from gpuyard.hosts.plan.steps import FileChange, PlanDraft, Step
from gpuyard.hosts.scripts import with_base

UNITS = "/etc/systemd/system"


def fixed_file(draft: PlanDraft, path: str, text: str, mode: str = "644") -> FileChange:
    return replace(draft.file(path, text, mode), is_boilerplate=True)


def unit_file(draft: PlanDraft, unit: str, text: str) -> FileChange:
    return fixed_file(draft, f"{UNITS}/{unit}", OWN_FILE + text)


def program_path(name: str) -> str:
    return f"/usr/local/sbin/gpuyard-{name}"


def program_file(draft: PlanDraft, name: str) -> FileChange:
    text = f"#!/bin/sh\n{OWN_FILE}set -eu\n{with_base(f'formation/programs/{name}')}"
    return fixed_file(draft, program_path(name), text, "755")


def add_services(draft: PlanDraft, step: Step, units: Mapping[str, str], needed: bool = False) -> None:
    """Add a step that also installs the units, and enables and starts those that have an [Install]."""
    files = [unit_file(draft, unit, text) for unit, text in units.items()]
    started = [unit for unit, text in units.items() if "[Install]" in text]
    calls = [
        *step.calls,
        *(call for unit in started for call in (("enable_unit", unit), ("reload_or_restart_unit", unit))),
    ]
    stops = tuple(action("disable-service", unit) for unit in started)
    # Only the step that brought the units removes them. A later one just restores its files.
    is_first = not all(file.old for file in files)
    undo = Undo(before=stops + step.undo.before, after=(action("reload-services"),)) if is_first else Undo()
    is_off = not all(draft.facts.is_enabled(unit) and draft.facts.is_active(unit) for unit in started)
    step = replace(step, files=(*step.files, *files), calls=tuple(calls), undo=undo, is_for_cluster=True)
    draft.add(step, needed or is_off)
