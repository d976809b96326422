"""Printing hosts' plans, as text or JSON."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from gpuyard.common.text import counted, printable, redacted
from gpuyard.hosts.plan.steps import HostPlan

_MAX_NAMES = 12


@dataclass(frozen=True)
class PlannedHost:
    host: str
    pool: str
    plan: HostPlan

    def to_json(self) -> dict[str, object]:
        return {
            "host": self.host,
            "pool": self.pool,
            "steps": [step.to_json() for step in self.plan.steps],
            "needs_reboot": self.plan.needs_reboot,
            "notes": [redacted(note) for note in self.plan.notes],
            "refusals": [redacted(refusal) for refusal in self.plan.refusals],
        }


@dataclass(frozen=True)
class PlannedCluster:
    """What is done to a cluster besides its hosts' steps."""

    name: str
    changes: Sequence[str]
    refusals: Sequence[str] = ()
    notes: Sequence[str] = ()

    def to_json(self) -> dict[str, object]:
        return {key: [*map(redacted, getattr(self, key))] for key in ("changes", "refusals", "notes")}

    def lines(self) -> Iterator[str]:
        yield f"The cluster {self.name}"
        yield from (f"  refused: {each}" for each in self.refusals)
        yield from (f"  {number}. {each}" for number, each in enumerate(self.changes, 1))
        if not (self.refusals or self.changes):
            yield "  nothing to change"
        yield from (f"  note: {each}" for each in self.notes)


def print_plans(plans: Sequence[PlannedHost], cluster: PlannedCluster | None = None) -> None:
    """Print the plans and a summary. Hosts with identical plans are shown together."""
    groups: dict[tuple[str, ...], list[str]] = {}
    for each in plans:
        groups.setdefault((each.pool, *_lines(each.plan)), []).append(each.host)
    for (pool, *lines), hosts in groups.items():
        more = f" and {len(hosts) - _MAX_NAMES} more" if hosts[_MAX_NAMES:] else ""
        for line in (f"{', '.join(hosts[:_MAX_NAMES])}{more} (pool {pool})", *lines, ""):
            print(printable(redacted(line.replace("\t", "    "))))
    for line in (*cluster.lines(), "") if cluster else ():
        print(printable(redacted(line)))
    counts = {
        "to change": sum(not each.plan.is_empty for each in plans),
        "to reboot": sum(each.plan.needs_reboot for each in plans),
        "refused": sum(bool(each.plan.refusals) for each in plans),
    }
    print(
        f"{counted(len(plans), 'host')}: {', '.join(f'{count} {what}' for what, count in counts.items())}.",
        flush=True,
    )


def _lines(plan: HostPlan) -> Iterator[str]:
    for refusal in plan.refusals:
        yield f"  refused: {refusal}"
    for reason in plan.reboot_due:
        yield f"  a reboot is due: {reason}"
    for number, step in enumerate(plan.steps, 1):
        marks = {
            "needs a reboot": step.needs_reboot,
            "stops GPU work": step.disrupts,
            "planned again at its turn": step.is_deferred,
        }
        yield f"  {number}. {step.title}" + "".join(f" [{mark}]" for mark in marks if marks[mark])
        if step.reason:
            yield f"     {'' if step.entry else 'why: '}{step.reason}"
        for call in step.calls:
            if call[0] in ("install_packages", "install_dkms", "install_like_driver", "remove_packages"):
                yield f"     {call[0].partition('_')[0]}s: {' '.join(call[1:])}"
        if paths := [change.path for change in step.files if change.is_boilerplate]:
            yield f"     writes: {' '.join(paths)}"
        for change in (each for each in step.files if not each.is_boilerplate):
            yield from (f"       {line}" for line in change.diff().split("\n"))
    if plan.is_empty and not plan.refusals:
        yield "  nothing to change"
    for note in plan.notes:
        yield f"  note: {note}"
