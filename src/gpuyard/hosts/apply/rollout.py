"""Running many hosts at once, with a changed driver tried on one host of its pool first."""

from collections.abc import Callable, Collection, Sequence
from threading import Event, Lock

from gpuyard.common.parallel import in_parallel, wait_interruptibly
from gpuyard.hosts.apply.host_run import HostRun, Outcome, State
from gpuyard.hosts.plan.host import DRIVERS
from gpuyard.hosts.plan.steps import DRIVER, KERNEL, VERIFY


def _replaces_driver(run: HostRun) -> bool:
    had_one = bool(run.facts.nvidia_library or run.facts.loaded_nvidia)
    return not run.facts.is_chroot and any(
        step.key in DRIVERS and not step.entry and (step.disrupts or (had_one and step.key == DRIVER))
        for step in run.plan.steps
    )


def _is_unverified(run: HostRun) -> bool:
    has_tried = any(
        each.record.key in DRIVERS and each.record.settings == run.context.digest
        for each in run.facts.journal
    )
    return has_tried and run.plan.step(VERIFY) is not None


def canaries(runs: Sequence[HostRun], leaders: Collection[str] = ()) -> dict[str, HostRun]:
    """Choose the host of each pool that gets a new driver first.

    If the driver has already failed on a host, that host is chosen again, so that no second one breaks.
    """
    chosen: dict[str, HostRun] = {}
    pools = {run.context.name for run in runs if _replaces_driver(run)}
    for is_fit in (_is_unverified, _replaces_driver):
        for run in sorted(runs, key=lambda each: (each.is_local, each.name in leaders)):
            if run.context.name in pools and is_fit(run):
                chosen.setdefault(run.context.name, run)
    return chosen


def roll_out(
    runs: Sequence[HostRun],
    parallel: int,
    on_end: Callable[[HostRun, Outcome], None],
    leaders: Collection[str] = (),
) -> None:
    """`leaders` names a control plane's hosts. They reboot last and singly, to keep etcd's majority."""
    first = canaries(runs, leaders)
    rebooting_leaders = [run for run in runs if run.name in leaders and run.plan.needs_reboot]
    turn, failed_leaders = Lock(), list[str]()
    ended = {canary: Event() for canary in first.values()}
    states: dict[HostRun, State] = {}

    def in_turn(run: HostRun) -> Outcome:
        with turn:
            if failed_leaders:
                return Outcome(
                    "halted", f"the control plane can't spare it, since {failed_leaders[0]} has failed"
                )
            if (outcome := run.run()).state == "failed":
                failed_leaders.append(run.name)
            return outcome

    def one(run: HostRun) -> None:
        canary = first.get(run.context.name)
        if canary and canary is not run and any(map(run.plan.step, DRIVERS)):
            wait_interruptibly(ended[canary].wait)
            if states[canary] != "changed":
                why = "needs --reboot" if states[canary] == "needs reboot" else "did not pass there"
                what = "kernel" if run.plan.step(KERNEL) else "driver"
                on_end(run, Outcome("halted", f"the new {what} goes to {canary.name} first, and {why}"))
                return
        outcome = in_turn(run) if run in rebooting_leaders else run.run()
        on_end(run, outcome)
        if canary is run:
            states[run] = outcome.state
            ended[run].set()

    # This machine's reboot would end the whole run, so it comes last.
    local = [run for run in runs if run.is_local and run.plan.needs_reboot]
    late = [*(run for run in rebooting_leaders if run not in local), *local]
    last = [run for run in late if run not in first.values()]
    in_parallel(
        one,
        sorted((run for run in runs if run not in last), key=lambda run: run not in first.values()),
        parallel,
    )
    in_parallel(one, last, 1)
