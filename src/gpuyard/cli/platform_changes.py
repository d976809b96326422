"""`gpuyard plan`, `apply` and `up` on a platform."""

import sys
from collections.abc import Collection, Iterator
from contextlib import contextmanager, redirect_stdout
from dataclasses import replace

import typer

from gpuyard.cli import host_options
from gpuyard.cli.change_options import ChangeOptions
from gpuyard.cli.console import print_json, say
from gpuyard.cli.platform_survey import Survey
from gpuyard.common.errors import RefusedError
from gpuyard.common.text import counted, printable, redacted, tally
from gpuyard.platforms.apply import Applier, Outcome, apply_lock
from gpuyard.platforms.interface import Consent, PlatformPlan
from gpuyard.spec.schema import ClusterSpec


def show_plan(survey: Survey) -> bool:
    """Print the plan, and return whether it has changes."""
    plan = survey.plan()
    if survey.options.as_json:
        print_json(plan.to_json(survey.spec))
    else:
        _print_plan(plan, ())
    if plan.refusals:
        raise typer.Exit(1)
    return bool(plan.changes)


def apply_plan(survey: Survey, consents: Collection[Consent]) -> None:
    spec, options = survey.spec, survey.options
    with apply_lock(spec):
        plan = survey.plan()
        remedy = "settle what is refused" + ", or narrow it with --pool" * (not survey.has_queue)
        present_plan(spec, plan, consents, options, remedy)
        acting = [each for each in plan.changes if (each.start or each.stops) and not each.is_held(consents)]
        if acting and not options.yes:
            destructive = sum(change.needs is not None for change in acting)
            warning = f", of which {destructive} can't be undone" if destructive else ""
            host_options.confirm(f"Make {counted(len(acting), 'change')}{warning}?")
        with interruptible("up" if survey.infrastructure.request.is_whole_cluster else "apply"):
            if survey.has_queue and acting:
                survey.steps.fetch()
            survey, plan, outcomes = _carry_out(survey, plan, consents)
            if survey.has_queue and all(each.state in ("done", "held") for each in outcomes):
                survey.steps.finish()
    report_outcomes(spec, plan, outcomes, options, survey.steps.closing_lines)


def _carry_out(
    survey: Survey, plan: PlatformPlan, consents: Collection[Consent]
) -> tuple[Survey, PlatformPlan, list[Outcome]]:
    """Make the infrastructure, and then the rest, which is planned again now that the ids are known."""

    def apply(plan: PlatformPlan) -> list[Outcome]:
        options = survey.options
        return Applier(survey.request, plan, survey.workloads, options.at_once, options.force).apply(consents)

    if not (first := [each for each in plan.changes if each.stage == "infrastructure"]):
        return survey, plan, apply(plan)
    outcomes = apply(PlatformPlan(first, is_partial=True))
    if any(each.state != "done" for each in outcomes):
        skipped = Outcome("skipped", "an earlier change was not made")
        return survey, plan, [*outcomes, *[skipped] * (len(plan.changes) - len(first))]
    survey = survey.again()
    if (rest := survey.plan()).refusals:
        raise RefusedError(f"{'; '.join(rest.refusals)}; what was made so far stays, and `down` removes it")
    return survey, replace(plan, changes=[*first, *rest.changes]), [*outcomes, *apply(rest)]


@contextmanager
def interruptible(command: str) -> Iterator[None]:
    try:
        yield
    except KeyboardInterrupt:
        say(f"interrupted; what was started goes on, and another {command} takes it up")
        raise typer.Exit(130) from None


def present_plan(
    spec: ClusterSpec, plan: PlatformPlan, consents: Collection[Consent], options: ChangeOptions, remedy: str
) -> None:
    """Print a plan that is about to be carried out, and stop if it refuses anything."""
    with redirect_stdout(sys.stderr if options.as_json else sys.stdout):
        _print_plan(plan, consents)
    if plan.refusals:
        if options.as_json:
            print_json(plan.to_json(spec))
        raise RefusedError(f"nothing was changed; {remedy}")


def report_outcomes(
    spec: ClusterSpec,
    plan: PlatformPlan,
    outcomes: list[Outcome],
    options: ChangeOptions,
    closing_lines: list[str],
) -> None:
    if options.as_json:
        document = plan.to_json(spec)
        for entry, outcome in zip(document["changes"], outcomes, strict=True):
            entry.update(state=outcome.state, detail=outcome.detail and redacted(outcome.detail))
        print_json(document)
    elif outcomes:
        for change, outcome in zip(plan.changes, outcomes, strict=True):
            if outcome.detail:
                print(printable(redacted(f"{change.subject} {outcome.state}: {outcome.detail}")))
        print(f"{counted(len(outcomes), 'change')}: {tally(outcome.state for outcome in outcomes)}.")
    for line in closing_lines:
        print(printable(line), file=sys.stderr if options.as_json else sys.stdout)
    if any(outcome.state != "done" for outcome in outcomes):
        raise typer.Exit(1)


def _print_plan(plan: PlatformPlan, consents: Collection[Consent]) -> None:
    for line in _lines(plan, consents):
        print(printable(redacted(line)), flush=True)


def _lines(plan: PlatformPlan, consents: Collection[Consent]) -> Iterator[str]:
    for number, change in enumerate(plan.changes, 1):
        is_flagged = change.needs and not plan.is_teardown
        mark = f" [{'' if change.needs in consents else 'needs '}--{change.needs}]" if is_flagged else ""
        yield f"{number}. {change.subject}: {change.title}{mark}"
        yield from (f"     {detail}" for detail in (*change.differences, *change.details))
    yield from (f"refused: {refusal}" for refusal in plan.refusals)
    yield from (f"note: {note}" for note in plan.notes)
    if plan.changes or plan.refusals:
        yield f"{counted(len(plan.changes), 'change')} to make, {len(plan.refusals)} refused."
    else:
        yield "Nothing to change."
