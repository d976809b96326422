"""Carrying out one host's plan in rounds: run the steps that are ready, or reboot, then plan again."""

import posixpath
import shlex
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from threading import Semaphore
from typing import Literal

from gpuyard.common.errors import GpuyardError, HostError, HostLostError, RefusedError
from gpuyard.common.parallel import ignore_interrupts, wait_interruptibly
from gpuyard.common.text import listed
from gpuyard.hosts.apply.dry_run import dry_run, triable_packages
from gpuyard.hosts.apply.maintenance import BootTimeoutError, DrainOptions, HostMaintenance
from gpuyard.hosts.apply.step_scripts import step_script, undo_script
from gpuyard.hosts.journal import CLUSTER_SETTINGS, StepRecord
from gpuyard.hosts.plan.context import PoolContext
from gpuyard.hosts.plan.nvidia_driver import PERSISTENCE
from gpuyard.hosts.plan.steps import KERNEL, VERIFY, Planner, Step
from gpuyard.hosts.plan.undo import rollback_planner
from gpuyard.hosts.survey.facts import Facts
from gpuyard.hosts.survey.holders import GPU_NODES
from gpuyard.hosts.survey.reading import survey_host
from gpuyard.remote.transport import Transport
from gpuyard.solvers.known_good import add_records

State = Literal["unchanged", "changed", "needs reboot", "refused", "failed", "halted"]

_STEP_TIMEOUT_S = 2 * 3600
_MAX_ROUNDS = 12
# The steps that are the first to use a new driver. If one of them fails, the driver is the likely cause.
_DRIVER_TRIALS = (
    "reload",
    "load-nvidia",
    "start-fabric",
    PERSISTENCE,
    "cdi-nvidia",
    "load-amdgpu",
    KERNEL,
    VERIFY,
)


@dataclass(frozen=True)
class Outcome:
    state: State
    detail: str | None = None
    steps: int = 0

    @property
    def has_succeeded(self) -> bool:
        return self.state in ("unchanged", "changed")


@dataclass
class Rollout:
    """The settings and the state that all hosts of one `apply` or `undo` share."""

    may_reboot: bool
    at_once: int
    drain_options: DrainOptions
    known_good: Path
    say: Callable[[str], None]
    ends_maintenance: bool = True
    """False leaves a host out of service that an earlier run left so, for a later phase to decide."""
    lost: list[str] = field(default_factory=list)
    """The hosts that did not come back from their reboot."""

    def __post_init__(self) -> None:
        self.out_of_service = Semaphore(self.at_once)


class _HaltedError(GpuyardError):
    """The host was left alone because of what happened to other hosts."""


class _DriverError(HostError):
    """The driver does not work."""


class HostRun:
    """Carries out one host's plan. `planner` makes the plan again after each round of steps."""

    def __init__(
        self, transport: Transport, context: PoolContext, planner: Planner, facts: Facts, rollout: Rollout
    ) -> None:
        self.name, self.is_local = transport.target.name, transport.target.is_local
        self.context, self.facts, self.plan = context, facts, planner(facts)
        self._transport, self._planner, self._rollout = transport, planner, rollout
        self._maintenance = HostMaintenance(transport, facts, rollout.drain_options, self._say)
        self._times_run: Counter[Step] = Counter()
        self._tried_packages: set[str] = set()
        self._is_out_of_service = self._is_rolled_back = False

    def run(self) -> Outcome:
        outcome = Outcome("failed", "it was interrupted")
        try:
            outcome = self._converge_or_roll_back()
        except _HaltedError as error:
            outcome = Outcome("halted", str(error))
        except RefusedError as error:
            outcome = Outcome("failed" if self._times_run else "refused", str(error))
        except GpuyardError as error:
            outcome = Outcome("failed", str(error))
        finally:
            ignore_interrupts()
            outcome = self._return_to_service(outcome)
        return outcome

    def _return_to_service(self, outcome: Outcome) -> Outcome:
        state, detail = outcome.state, outcome.detail
        is_fit = outcome.has_succeeded or self._is_rolled_back
        try:
            if self._rollout.ends_maintenance and (node := self._maintenance.resume(has_succeeded=is_fit)):
                detail = f"{detail}; the node {node} stays cordoned"
        except GpuyardError as error:
            state, detail = "failed", f"{detail}; {error}" if detail else str(error)
        finally:
            self._transport.close()
            if self._is_out_of_service:
                self._rollout.out_of_service.release()
        return Outcome(state, detail, self._times_run.total())

    def _converge_or_roll_back(self) -> Outcome:
        try:
            return self._converge()
        except _DriverError as error:
            # The steps of the last round are not in the journal as it was surveyed.
            self._survey()
            if not (planner := rollback_planner(self.facts)):
                raise
            return Outcome("failed", f"{error}\n{self._roll_back(planner)}")

    def _roll_back(self, planner: Planner) -> str:
        """Bring back the earlier driver or kernel, and say how that ended."""
        self._planner, self.plan = planner, planner(self.facts)
        what = "kernel" if self.plan.step(KERNEL) else "driver"
        self._say(f"going back to the earlier {what}")
        try:
            if (outcome := self._converge()).state == "needs reboot":
                return f"Going back to the earlier {what} needs a reboot: {outcome.detail}"
            self._maintenance.verify(self.facts)
        except GpuyardError as error:
            return f"Going back to the earlier {what} failed too: {error}"
        self._is_rolled_back = True
        version = self.facts.kernel if what == "kernel" else self.facts.loaded_nvidia
        return f"It is back on the {what} {version}, which passed verify."

    def _converge(self) -> Outcome:
        will_reboot = self.plan.needs_reboot and self._rollout.may_reboot
        if will_reboot or any(step.disrupts and not step.needs_reboot for step in self.plan.steps):
            self._maintenance.check()
        has_changed = False
        for _ in range(_MAX_ROUNDS):
            if self.plan.refusals:
                raise RefusedError(listed(self.plan.refusals))
            if self.plan.is_empty:
                return Outcome("changed" if has_changed else "unchanged")
            self._try_packages()
            ready = [step for step in self.plan.steps if not step.is_deferred]
            # New libraries under a running module would break every job until the reboot.
            blocked = next((step for step in ready if step.disrupts and step.needs_reboot), None)
            if not self._rollout.may_reboot and (blocked or not ready):
                why = f"{blocked.title}: not begun" if blocked else listed(self.plan.reboot_due)
                return Outcome("needs reboot", f"{why}; run the command again with --reboot")
            for step in ready:
                try:
                    self._run_step(step)
                except HostError as error:
                    if step.key in _DRIVER_TRIALS and not (step.entry or isinstance(error, HostLostError)):
                        raise _DriverError(str(error)) from error
                    raise
            if not ready:
                self._reboot()
                if self.is_local:
                    return Outcome("needs reboot", "it is rebooting; run the command again once it is up")
            has_changed = True
            self._survey()
            self.plan = self._planner(self.facts)
        raise HostError("its plan does not come to an end; see `gpuyard plan` and `gpuyard doctor`")

    def _survey(self) -> None:
        self.facts = Facts(survey_host(self._transport, self.context.pool.runtime.config))

    def _try_packages(self) -> None:
        if packages := set(triable_packages(self.plan.steps, self.facts)) - self._tried_packages:
            self._tried_packages |= packages
            self._say("trying the installation without changing anything")
            shell = partial(self._transport.run, timeout_s=_STEP_TIMEOUT_S)
            for line in dry_run(shell, self.plan.steps, self.facts):
                self._say(line)

    def _run_step(self, step: Step) -> None:
        if self._times_run[step] >= (1 if step.needs_reboot else 2):
            raise HostError(
                f"'{step.title}' ran and did not take effect: {step.reason}; see `gpuyard doctor`"
            )
        if step.disrupts:
            self._take_out_of_service()
            self._maintenance.wait_until_idle(step.nodes)
        self._say(step.title)
        self._times_run[step] += 1
        if step.key == VERIFY and not step.entry:
            add_records(self._rollout.known_good, self._maintenance.verify(self.facts))
        script = undo_script(step) if step.entry else step_script(step, self._record_of(step))
        try:
            self._upload(step)
            output = self._transport.run(script, _STEP_TIMEOUT_S)
        except HostError as error:
            raise HostError(f"{step.title}:\n{error}") from error
        for line in filter(None, output.splitlines()):
            self._say(line)

    def _upload(self, step: Step) -> None:
        if folders := {posixpath.dirname(each.destination) for each in step.uploads}:
            self._transport.run(shlex.join(["install", "-d", "-m", "755", *folders]))
        for upload in step.uploads:
            self._transport.put(upload.source(), upload.destination)

    def _record_of(self, step: Step) -> StepRecord:
        files, undo = [change.path for change in step.files], step.undo
        # If the run's first step is the journal's last and is unfinished, it continues in the same entry.
        last = self.facts.journal[-1] if self.facts.journal and self._times_run.total() == 1 else None
        if last and last.record.key == step.key and not last.is_done:
            files, undo = [*last.record.files, *files], last.record.undo.extended_by(undo)
        use, paths = self.context.pool.use, tuple(dict.fromkeys(files))
        digest = CLUSTER_SETTINGS if step.is_for_cluster else self.context.digest
        return StepRecord(key=step.key, title=step.title, use=use, settings=digest, files=paths, undo=undo)

    def _take_out_of_service(self) -> None:
        if self._is_out_of_service:
            return
        self._maintenance.check()
        wait_interruptibly(self._rollout.out_of_service.acquire)
        self._is_out_of_service = True
        # One lost host can be bad luck. More mean that the change itself keeps hosts from booting.
        if len(lost := self._rollout.lost) >= max(2, self._rollout.at_once):
            raise _HaltedError(f"{listed(lost)} did not come back from their reboots; look at them first")
        self._maintenance.drain()

    def _reboot(self) -> None:
        self._take_out_of_service()
        self._maintenance.wait_until_idle(GPU_NODES)
        try:
            self._maintenance.reboot()
        except BootTimeoutError:
            self._rollout.lost.append(self.name)
            raise

    def _say(self, text: str) -> None:
        self._rollout.say(f"{self.name}: {text}")
