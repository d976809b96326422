"""The dispatcher: it stores what has happened, asks the scheduler, and starts what that chose.

Commands and the runner's reports wait in an inbox. One step applies them all, and the scheduler's decision,
in one transaction. Only then does it answer, signal and start. If the commit fails, the state is read again.
"""

import asyncio
import logging
import os
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple, TypeVar

from gpuyard.batch.config.server import Config
from gpuyard.batch.events import EventFeed
from gpuyard.batch.notifier import Notifier
from gpuyard.batch.runner import PreparedStart, Runner
from gpuyard.batch.state.attempt import Attempt, Interruption
from gpuyard.batch.state.events import (
    ActionRequested,
    AttemptDispatched,
    AttemptExited,
    AttemptInterrupted,
    AttemptNotStarted,
    AttemptPreempted,
    AttemptProgressed,
    AttemptStarted,
    Effects,
    Event,
    NodeChanged,
    NodeRemoved,
    NodeStateSet,
    StepEffects,
    TimePassed,
    WindowSet,
)
from gpuyard.batch.state.hardware import FaultRules
from gpuyard.batch.state.job import Job
from gpuyard.batch.state.transitions import JobState
from gpuyard.batch.stats.recorder import Recorder
from gpuyard.batch.storage.jobs import Store
from gpuyard.common.errors import ForbiddenError, GpuyardError, NotFoundError, RefusedError, StorageError
from gpuyard.common.json_types import Json
from gpuyard.jobs.types import Cause, ExitResult
from gpuyard.scheduler.cluster import Allocation
from gpuyard.scheduler.nodes import Node
from gpuyard.scheduler.policy import DAY_S, Ledger
from gpuyard.scheduler.schedule import Decision, schedule

log = logging.getLogger(__name__)

T = TypeVar("T")
_SERVER_USER = "gpuyard"
_RETRY_S = 2.0
_PURGE_PAUSE_S = 0.5
_LEDGER_S = 367 * DAY_S
_LEARNT_ATTEMPTS = 2000


class _Message(NamedTuple):
    run: Callable[[], Any]
    done: asyncio.Future[Any]
    is_report: bool
    """A runner's report is tried again after a failed commit. A command fails instead."""


class Dispatcher:
    """It is the runner's listener too. Open the runner with it, and then call `recover`."""

    def __init__(self, store: Store, config: Config, runner: Runner) -> None:
        self.store, self.config, self.runner = store, config, runner
        self.policy, self.feed, self.decision = config.policy(), EventFeed(), Decision()
        self.notifier, self.stats = Notifier(), Recorder(store)
        self.trouble: str | None = None
        """Why the last step failed."""
        self._loop = asyncio.get_running_loop()
        self._inbox: list[_Message] = []
        self._effects = StepEffects()
        self._unsaved_jobs: dict[int, Job] = {}
        self._now = time.time()
        self._alarm: asyncio.TimerHandle | None = None
        self._purge_timer: asyncio.TimerHandle | None = None
        # The first step is the one in `recover`.
        self._is_step_due = self._needs_cycle = True
        self.state, self._is_stale = self._load(), False

    @property
    def is_idle(self) -> bool:
        return not (self.state.jobs or self._inbox)

    @property
    def problem(self) -> str | None:
        """Why no job can start for now."""
        return self.trouble or self.runner.problem()

    def job(self, job_id: int) -> Job:
        if not (job := self.state.jobs.get(job_id) or self.store.history.job(job_id)):
            raise NotFoundError(f"there is no job {job_id}; see `gpuyard jobs --all`")
        return job

    def find_task(self, own_id: int) -> tuple[Job, int | None]:
        """The job that has this id, and None; or the array that has a task of this id, and its number."""
        if job := self.state.jobs.get(own_id):
            return job, None
        job = self.store.history.job_at_or_before(own_id)
        if not job or own_id >= job.id + job.spec.id_count:
            raise NotFoundError(f"there is no job {own_id}; see `gpuyard jobs --all`")
        task = None if own_id == job.id else job.spec.tasks.number_of(job.id, own_id)
        return self.state.jobs.get(job.id, job), task

    def recover(self) -> None:
        """Hand stored attempts to the runner, and store the ends that were missed."""
        self._read_nodes()
        for attempt in self.state.attempts():
            self.runner.recover(attempt, partial(self.store.launch, attempt.job.id))
            if attempt.has_new_limit:
                self.runner.update_limits(attempt)
            if attempt.stop_signal or attempt.is_suspended:
                self.runner.signal(attempt, attempt.stop_signal or "STOP")
        self._step()

    async def reconfigure(self, config: Config) -> None:
        """Use new settings. Jobs keep the queue and the request with which they were admitted."""
        self.config, self.policy = config, config.policy()
        self.state.ledger, self.state.faults.rules = self._read_ledger(), self._fault_rules()
        self.state.cluster.set_pools(config.counts(per_host=False))
        self._wake()
        await self.runner.node_source.refresh(config)

    def execute(self, command: Callable[[], T]) -> asyncio.Future[T]:
        """Run a command in the next step, and give its result once that step is on disk.

        The command changes the state through `apply`. If it refuses, it must do so before that.
        """
        return self._post(command, is_report=False)

    def apply(self, event: Event) -> Effects:
        """For use inside a step."""
        effects = self.state.apply(event, self._now)
        self.store.save(event, effects)
        self._effects.add(effects)
        self._unsaved_jobs |= effects.changed_jobs
        self._needs_cycle |= effects.needs_cycle
        return effects

    def interrupt(
        self, attempt: Attempt, cause: Cause, reason: str, requeue: bool = False, pause_s: float = 0
    ) -> asyncio.Future[Effects]:
        """End an attempt for a reason of the server's own. `Interruption` describes the arguments."""
        interruption = Interruption(cause=cause, reason=reason, requeue=requeue, pause_s=pause_s, card=None)
        return self._report(AttemptInterrupted(attempt, interruption))

    def node_changed(self, node: Node) -> None:
        self.state.apply(NodeChanged(node), time.time())
        self._wake()

    def node_removed(self, name: str) -> None:
        self.state.apply(NodeRemoved(name), time.time())
        self._wake()

    def node_failed(self, node: str, reason: str) -> None:
        log.error("node %s is drained: %s", node, reason)
        self._report(NodeStateSet(node, None, False, _SERVER_USER, reason, time.time()))

    def attempt_progress(self, attempt: Attempt, note: str | None) -> None:
        self.state.apply(AttemptProgressed(attempt, note), time.time())

    async def attempt_dispatching(self, attempt: Attempt, gpus: list[Json] | None = None) -> None:
        await self._report(AttemptDispatched(attempt, gpus))

    def attempt_exited(self, attempt: Attempt, result: ExitResult, ended_at: float) -> None:
        self._report(AttemptExited(attempt, result, ended_at))

    def attempt_not_started(self, attempt: Attempt, obstacle: str | None = None) -> None:
        self._report(AttemptNotStarted(attempt, obstacle))

    def _load(self) -> JobState:
        current_name, now = self.runner.node_source.current_name, time.time()
        jobs, last_id = self.store.load_active(current_name), self.store.last_job_id()
        state = JobState(jobs, last_id, self._read_ledger(), now, self._fault_rules())
        state.cluster.set_pools(self.config.counts(per_host=False))
        for setting in self.store.history.node_states():
            state.apply(replace(setting, node=current_name(setting.node)), now)
        for window in self.store.windows.current(now):
            state.apply(WindowSet(replace(window, nodes=frozenset(map(current_name, window.nodes)))), now)
        return state

    def _fault_rules(self) -> FaultRules:
        return FaultRules(self.runner.capabilities.fault_wait_s, self.config.max_gpu_faults)

    def _read_ledger(self) -> Ledger:
        ledger = Ledger(self.config.half_life_days * DAY_S)
        for usage in self.store.usage.since(time.time() - _LEDGER_S):
            ledger.charge(usage.account, usage.gpu_s, usage.slot_s, usage.time)
        for scheduling_class, ran_s in self.store.history.run_times(_LEARNT_ATTEMPTS):
            ledger.run_times.learn(scheduling_class, ran_s)
        return ledger

    def _read_nodes(self) -> None:
        for node in self.runner.node_source.nodes():
            self.state.apply(NodeChanged(node), time.time())

    def _report(self, event: Event) -> asyncio.Future[Effects]:
        return self._post(partial(self.apply, event), is_report=True)

    def _post(self, run: Callable[[], T], is_report: bool) -> asyncio.Future[T]:
        self._inbox.append(message := _Message(run, self._loop.create_future(), is_report))
        self._wake(needs_cycle=False)
        return message.done

    def _wake(self, needs_cycle: bool = True) -> None:
        self._needs_cycle |= needs_cycle
        if not self._is_step_due:
            self._is_step_due = True
            self._loop.call_soon(self._step)

    def _wake_in(self, delay_s: float) -> None:
        if self._alarm:
            self._alarm.cancel()
        self._alarm = self._loop.call_later(delay_s, self._wake)

    def _step(self) -> None:
        self._is_step_due, self._now = False, time.time()
        messages, self._inbox, self._effects = self._inbox, [], StepEffects()
        try:
            if self._is_stale:
                self._reload()
            with self.store.transaction():
                self.apply(TimePassed())
                results = [self._run(message) for message in messages]
                for event in self.state.fault_events(self._now):
                    self.apply(event)
                attempts = self._schedule()
                launches = {job: self.store.launch(job) for job in {each.job.id for each in attempts}}
                self._save_jobs()
        except Exception as error:
            self._fail(messages, error)
            return
        self.trouble = None
        for attempt in attempts:
            try:
                self.runner.start(attempt, launches[attempt.job.id])
            except Exception as error:
                self._could_not_start(attempt, error)
        self._carry_out(self._effects)
        self._purge_log_soon()
        for message, result in zip(messages, results, strict=True):
            if not message.done.cancelled():
                (message.done.set_exception if isinstance(result, GpuyardError) else message.done.set_result)(
                    result
                )
        self._set_alarm()

    def _run(self, message: _Message) -> Any:
        if not message.is_report:
            # A command may look up a job that has ended earlier in this step.
            self._save_jobs()
        try:
            return message.run()
        except StorageError:
            raise
        except GpuyardError as error:
            return error

    def _save_jobs(self) -> None:
        if self._unsaved_jobs:
            self.store.save_jobs(self._unsaved_jobs.values())
            self._unsaved_jobs = {}

    def _carry_out(self, step: StepEffects) -> None:
        effects, jobs = step.on_attempts, step.changed_jobs
        ended = [each.ended.attempt for each in effects if each.ended]
        ended += [each.vacated for each in effects if each.vacated]
        runner, calls = self.runner, list[Callable[[], None]]()
        for each in effects:
            for attempt in each.new_limits:
                calls.append(partial(runner.update_limits, attempt))
            for attempt, delivery in each.deliveries:
                calls.append(partial(runner.send_signal, attempt, *delivery))
            for attempt, name in each.signals:
                calls.append(partial(runner.signal, attempt, name))
        calls.append(partial(runner.release, ended))
        for call in calls:
            try:
                call()
            except Exception:
                log.exception("the runner failed")
        self.feed.publish(step.notices, jobs)
        self.stats.follow(effects)
        self.notifier.tell(step.notices, jobs, self.config)
        for job in jobs.values():
            if job.ended_at and (job.result.attempt or job.result.reason):
                outcome = job.result.reason or f"status {job.result.exit_status}"
                log.info("job %d of %s %s: %s", job.id, job.owner, job.state, outcome)

    def _purge_log_soon(self) -> None:
        """Rid the database's log of ended jobs' environments. That costs a sync, so it is put off."""
        if self.store.has_erased and not self._purge_timer:
            self._purge_timer = self._loop.call_later(_PURGE_PAUSE_S, self._purge_log)

    def _purge_log(self) -> None:
        self._purge_timer = None
        self.store.purge_log()
        self._purge_log_soon()

    def _fail(self, messages: list[_Message], error: Exception) -> None:
        log.error("%s", error, exc_info=not isinstance(error, StorageError | OSError))
        self._inbox[:0] = [message for message in messages if message.is_report]
        for message in messages:
            if not message.is_report and not message.done.cancelled():
                message.done.set_exception(error)
        self._wake_in(_RETRY_S)
        self.trouble, self._is_stale = str(error) or repr(error), True
        with suppress(StorageError):
            self._reload()

    def _reload(self) -> None:
        self.state, self._unsaved_jobs, self._needs_cycle, self._is_stale = self._load(), {}, True, False
        self._read_nodes()
        self.runner.release([])

    def _set_alarm(self) -> None:
        times = [self.state.next_deadline, self.decision.next_cycle_at]
        if self.state.jobs.backlog and self.policy.quotas:
            # Budgets are counted in whole days.
            times.append((self._now // DAY_S + 1) * DAY_S)
        if earliest := min(filter(None, times), default=None):
            self._wake_in(earliest - time.time())

    def _schedule(self) -> list[Attempt]:
        """Run a scheduling cycle if one is needed, and return the attempts that are to start."""
        state, immediate = self.state, self._effects.immediate_jobs
        if not (self._needs_cycle or immediate):
            return []
        while True:
            self._needs_cycle = False
            carryover = self.decision.carryover._replace(displaced=state.jobs.displaced_tasks())
            hints = carryover, self.runner.idle_workers()
            self.decision = schedule(
                state.jobs.backlog, state.cluster, self.policy, state.ledger, self._now, *hints
            )
            prepared = [(start, self._prepare(start)) for start in self.decision.starts]
            # The runner may have found a node to be otherwise than the scheduler thought.
            if not self._needs_cycle or all(each for _, each in prepared):
                break
            self.runner.release([])
        attempts = [attempt for start, each in prepared if each and (attempt := self._begin(start, each))]
        # Other jobs may have waited for these to start.
        if needs_another := self._needs_cycle:
            self._wake()
        late = {job.id: job for job in immediate if not job.running}
        for victim, job_id in self.decision.evictions.items():
            if job_id not in late:
                attempt = state.jobs[victim.job].running[victim.number]
                self.apply(AttemptPreempted(attempt, self.config.max_grace_s))
        self._needs_cycle = needs_another
        for job in late.values():
            self._cancel_immediate(job)
        return attempts

    def _prepare(self, start: Allocation) -> PreparedStart | Exception | None:
        try:
            return self.runner.prepare(start)
        except Exception as error:
            return error

    def _begin(self, start: Allocation, prepared: PreparedStart | Exception) -> Attempt | None:
        job, number = self.state.jobs[start.task.job], self.store.history.last_attempt(*start.task) + 1
        handle, gpus, may_have_run = PreparedStart("", []) if isinstance(prepared, Exception) else prepared
        nonce, secret, ids = os.urandom(8).hex(), os.urandom(32).hex(), self._free_ids(start)
        attempt = Attempt(job, start, number, nonce, handle, gpus, ids, may_have_run, secret=secret)
        self.apply(AttemptStarted(attempt))
        if isinstance(prepared, Exception):
            self._could_not_start(attempt, prepared)
            return None
        return attempt

    def _could_not_start(self, attempt: Attempt, error: Exception) -> None:
        log.error(
            "job %s: %s",
            attempt.label,
            error,
            exc_info=None if isinstance(error, GpuyardError | OSError) else error,
        )
        why = str(getattr(error, "strerror", None) or error)
        if isinstance(error, RefusedError | ForbiddenError):
            result = ExitResult(None, reason=f"it could not be started: {why}", cause="unstarted")
            self.attempt_exited(attempt, result, time.time())
        else:
            self.attempt_not_started(attempt, why or repr(error))

    def _free_ids(self, start: Allocation) -> dict[str, list[str]]:
        """Choose ids of the counted resources that have ids."""
        chosen = {}
        for grant in start.grants:
            for name, count in grant.counted:
                if name in self.config.resources and (ids := self.config.resources[name].ids):
                    others = (
                        self.state.jobs[job].running[task]
                        for job, task in self.state.cluster.grants_on(grant.node)
                    )
                    taken = {each for other in others for each in other.resource_ids.get(name, ())}
                    chosen[name] = [each for each in dict.fromkeys(ids) if each not in taken][:count]
        return chosen

    def _cancel_immediate(self, job: Job) -> None:
        """End a job that asked to start at once, and did not."""
        why = "it is held, or waits for another job"
        if self.decision.is_pending(job.spec.scheduling_class):
            why = self.decision.explain(job.spec.scheduling_class)
        if not job.ended_at:
            reason = f"it could not start at once: {why}"
            self.apply(ActionRequested("cancel", {job.id: job.waiting}, reason=reason))
        self._wake()
