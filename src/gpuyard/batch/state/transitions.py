"""`JobState`, the only code that changes jobs and attempts. It does no input or output."""

from collections.abc import Iterable, Iterator
from dataclasses import replace

from gpuyard.batch.state.actions import affected_attempts
from gpuyard.batch.state.active_jobs import ActiveJobs
from gpuyard.batch.state.attempt import Attempt, Interruption, RequeueCause
from gpuyard.batch.state.dependencies import Unmet, follow_parent
from gpuyard.batch.state.events import (
    ActionRequested,
    AttemptDispatched,
    AttemptEvent,
    AttemptExited,
    AttemptInterrupted,
    AttemptNotStarted,
    AttemptPreempted,
    AttemptProgressed,
    AttemptSettled,
    AttemptStarted,
    Effects,
    EndedAttempt,
    Event,
    JobAltered,
    JobsSubmitted,
    NodeChanged,
    NodeRemoved,
    NodeStateSet,
    TaskState,
    TimePassed,
    Usage,
    WindowSet,
)
from gpuyard.batch.state.hardware import FaultMatcher, FaultRules, may_be_hardware
from gpuyard.batch.state.job import CUT_SHORT, NEVER_RAN, NO_RESULT, Deferral, Job
from gpuyard.batch.state.nodes import NodeStates
from gpuyard.batch.state.outcomes import count_outcome, next_state, take_retry, worst_outcome
from gpuyard.jobs.task_ranges import NO_TASKS, TaskSet
from gpuyard.jobs.types import Cause, Delivery, ExitResult, StopSignal
from gpuyard.scheduler.cluster import Allocation, Cluster
from gpuyard.scheduler.policy import Ledger

_KEPT_ERRORS = 10


class JobState:
    def __init__(
        self, jobs: Iterable[Job], last_id: int, ledger: Ledger, now: float, rules: FaultRules | None = None
    ) -> None:
        self.jobs, self.cluster, self.ledger = ActiveJobs(now), Cluster(), ledger
        self.nodes, self.faults = NodeStates(self.cluster), FaultMatcher(self.cluster, rules or FaultRules())
        self._last_id, self._now, self._effects = last_id, now, Effects()
        self._warned: dict[Attempt, float] = {}
        """The attempts that have been warned of their preemption, and when each is to be stopped."""
        self._unsuccessful: dict[int, TaskSet] = {}
        """By job, the tasks that have just failed or been cancelled, until its followers have been told."""
        self.jobs.update((job.id, job) for job in jobs)
        for job in self.jobs.values():
            for attempt in job.running.values():
                self._restore(attempt)
            self.jobs.index(job)

    def _restore(self, attempt: Attempt) -> None:
        if attempt.exit:
            self.faults.waiting[attempt] = self._now + self.faults.rules.wait_s
        if attempt.is_vacated:
            attempt.job.vacated_count += 1
            return
        self.cluster.add(attempt.allocation)
        if attempt.stop_signal or attempt.warned_until or attempt.exit:
            self.cluster.mark_leaving(attempt.allocation.task, self._now)
        if attempt.warned_until and not attempt.stop_signal:
            self._warned[attempt] = attempt.warned_until

    @property
    def next_deadline(self) -> float | None:
        """When `TimePassed` or `fault_events` will next change something."""
        times = (self.jobs.next_start_time, self.faults.next_deadline, *self._warned.values())
        return min(filter(None, times), default=None)

    def attempts(self) -> list[Attempt]:
        """Those whose end the runner has yet to report."""
        holding = (self.jobs[each.task.job].running[each.task.number] for each in self.cluster.by_end)
        return [each for each in holding if not each.exit]

    def fault_events(self, now: float) -> Iterator[Event]:
        """What follows from the nodes' faults. Apply each event before taking the next."""
        yield from map(AttemptSettled, self.faults.settled(now))
        for task in self.faults.take_suspects():
            attempt = self.jobs[task.job].running[task.number]
            if not attempt.interruption and (interruption := self.faults.interruption(attempt, False)):
                yield AttemptInterrupted(attempt, interruption)

    def running_jobs(self) -> list[Job]:
        return [self.jobs[job] for job in sorted({each.task.job for each in self.cluster.by_end})]

    def apply(self, event: Event, now: float) -> Effects:
        self._now, self._effects = now, Effects()
        match event:
            case ActionRequested():
                for job_id, tasks in event.tasks.items():
                    # It has ended if it depended on a job that was just cancelled.
                    if job := self.jobs.get(job_id):
                        self._act(event, job, tasks)
            case AttemptStarted(attempt):
                self._start(attempt)
            case TimePassed():
                self._effects.needs_cycle = self.jobs.advance_to(now)
                for attempt in [each for each, due in self._warned.items() if due <= now]:
                    self._stop(attempt, "TERM", "preempted")
            case JobsSubmitted():
                self._submit(event)
            case JobAltered():
                self._alter(event)
            case NodeChanged() | NodeRemoved() | NodeStateSet():
                self.nodes.apply(event)
                if isinstance(event, NodeChanged) and event.node.gpu_faults:
                    self.faults.changed_nodes.add(event.node.name)
            case WindowSet(window):
                windows = self.cluster.windows | {window.id: window}
                self.cluster.windows = {key: each for key, each in windows.items() if each.end > now}
            case _:
                self._apply_to_attempt(event)
        return self._effects

    def _apply_to_attempt(self, event: AttemptEvent) -> None:
        job = self.jobs.get(event.attempt.job.id)
        attempt = job.running.get(event.attempt.task) if job else None
        # A runner may report twice, or late, when the task has ended or has a newer attempt.
        if not attempt or attempt.nonce != event.attempt.nonce:
            return
        match event:
            case AttemptSettled() if attempt.exit:
                self._end(attempt, ExitResult(**attempt.exit["result"]), attempt.exit["ended_at"])
            case _ if attempt.exit:
                pass
            case AttemptExited(_, result, ended_at) if self.faults.must_wait(attempt, result):
                self._await_fault(attempt, result, ended_at)
            case AttemptExited(_, result, ended_at):
                self._end(attempt, result, ended_at)
            case AttemptInterrupted(_, interruption):
                self._interrupt(attempt, interruption)
            case AttemptNotStarted(_, obstacle):
                if obstacle:
                    self.jobs.defer(attempt.job, obstacle, self._now)
                self._withdraw(attempt)
            case AttemptPreempted(_, longest_warning_s):
                self._preempt(attempt, longest_warning_s)
            case AttemptDispatched(_, gpus) if not attempt.may_have_run:
                attempt.gpus = gpus or attempt.gpus
                self.faults.changed_nodes.update(grant.node for grant in attempt.host_grants if gpus)
                attempt.may_have_run, self._effects.needs_cycle = True, False
                self._effects.changed_attempts.append(attempt)
                self._begin(attempt)
                self._changed(attempt.job)
            case AttemptProgressed(_, note):
                attempt.note = note

    def _submit(self, event: JobsSubmitted) -> None:
        classes_before, added = len(self.jobs.backlog), []
        for each in event.jobs:
            job = Job(self._last_id + 1, each.name, each.spec, self._now, each.spec.all_tasks)
            self.jobs[job.id] = job
            self._last_id += each.spec.id_count
            job.held = job.waiting if each.spec.options.hold else NO_TASKS
            job.parents = {kind: dict(parents) for kind, parents in each.parents.items()}
            self.jobs.index(job)
            self._announce("submitted", job)
            added.append((job, each))
        self._effects.added_jobs = added
        # A job that queues up behind others of its class can't start before they do.
        self._effects.needs_cycle = len(self.jobs.backlog) > classes_before
        for job, each in added:
            if each.unmet:
                self._cancel_unmet(job, each.unmet)
                self._changed(job)

    def _alter(self, event: JobAltered) -> None:
        job = self.jobs[event.job]
        has_new_limit = event.spec.request.runtime_s != job.spec.request.runtime_s
        self.jobs.unindex(job)
        job.name, job.spec, job.parents = event.name, event.spec, event.parents
        self.jobs.index(job)
        for attempt in job.running.values():
            if not attempt.is_vacated:
                self.cluster.change_class(attempt.allocation.task, job.spec.scheduling_class)
            old = attempt.allocation
            attempt.allocation = Allocation.at(old.start, old.task, job.spec.scheduling_class, old.grants)
            attempt.has_new_limit |= has_new_limit
        if has_new_limit:
            self._effects.changed_attempts += job.running.values()
            self._effects.new_limits = list(job.running.values())
        if event.unmet:
            self._cancel_unmet(job, event.unmet)
        self._announce("altered", job)
        self._changed(job)

    def _act(self, event: ActionRequested, job: Job, tasks: TaskSet) -> None:
        attempts = affected_attempts(event.action, job, tasks) if job.running else []
        match event.action:
            case "cancel":
                warns_first = event.stop_signal == "KILL" and job.spec.options.notify
                for attempt in attempts:
                    self._stop(
                        attempt, "USR2" if warns_first and not attempt.stop_signal else event.stop_signal
                    )
                self._cancel_waiting(job, tasks, event.reason)
            case "hold":
                job.held |= tasks
                job.held_by_manager |= tasks if event.is_by_manager else NO_TASKS
            case "release":
                job.held -= tasks
                job.held_by_manager -= tasks
            case "clear":
                job.errored -= tasks
                if job.faults:
                    job.faults["cards"] = []
                job.errors = {task: why for task, why in job.errors.items() if job.errored & job.only(task)}
            case "requeue":
                for attempt in attempts:
                    self._requeue(attempt)
            case "signal" if event.delivery:
                self._effects.deliveries += [(attempt, event.delivery) for attempt in attempts]
            case "suspend" | "resume":
                for attempt in attempts:
                    attempt.is_suspended = event.action == "suspend"
                    by_manager = event.is_by_manager or attempt.is_suspended_by_manager
                    attempt.is_suspended_by_manager = attempt.is_suspended and by_manager
                    self._effects.changed_attempts.append(attempt)
                    self._effects.signals.append((attempt, "STOP" if attempt.is_suspended else "CONT"))
        if event.action != "cancel":
            self._announce(event.action, job)
        self._changed(job)

    def _start(self, attempt: Attempt) -> None:
        job, self._effects.needs_cycle = attempt.job, False
        self.cluster.add(attempt.allocation)
        job.running[attempt.task] = attempt
        job.waiting -= job.only(attempt.task)
        self._effects.changed_attempts.append(attempt)
        if attempt.may_have_run:
            self._begin(attempt)
        self._changed(job)

    def _begin(self, attempt: Attempt) -> None:
        job, is_first = attempt.job, attempt.job.result.started_at is None
        result = job.result if job.spec.is_array else NO_RESULT
        job.result = result._replace(
            started_at=attempt.allocation.start if result.started_at is None else result.started_at,
            attempt=attempt.number,
            assigned_gpus=attempt.gpus,
            hosts=[grant.node for grant in attempt.host_grants],
        )
        self._announce("started", job, task=attempt.task, attempt=attempt.number, is_first=is_first)

    def _preempt(self, attempt: Attempt, longest_warning_s: float) -> None:
        warning = attempt.job.spec.options.warning
        if not warning or not attempt.may_have_run or attempt.is_suspended:
            self._stop(attempt, "TERM", "preempted")
            return
        attempt.requeue_cause = "preempted"
        attempt.warned_until = self._warned[attempt] = self._now + min(warning.before_s, longest_warning_s)
        self.cluster.mark_leaving(attempt.allocation.task, self._now)
        self._effects.changed_attempts.append(attempt)
        self._effects.deliveries.append((attempt, Delivery(warning.signal, warning.target)))

    def _requeue(self, attempt: Attempt) -> None:
        if not attempt.stop_signal:
            self._stop(attempt, "TERM", attempt.requeue_cause or "rerun")
        elif attempt.requeue_cause == "preempted":
            # It has asked to run again, and so it does even if it now exits by itself.
            attempt.warned_until = attempt.warned_until or self._now
            self._effects.changed_attempts.append(attempt)

    def _interrupt(self, attempt: Attempt, interruption: Interruption) -> None:
        if not attempt.stop_signal:
            self._stop(attempt, "TERM")
            attempt.interruption = interruption
        elif attempt.requeue_cause and interruption["cause"] == "hardware":
            attempt.interruption = interruption
            self._effects.changed_attempts.append(attempt)

    def _stop(
        self, attempt: Attempt, stop_signal: StopSignal, requeue_cause: RequeueCause | None = None
    ) -> None:
        attempt.stop_signal, attempt.requeue_cause, attempt.is_suspended = stop_signal, requeue_cause, False
        attempt.interruption = None
        self._warned.pop(attempt, None)
        self._effects.changed_attempts.append(attempt)
        if not attempt.exit:
            self.cluster.mark_leaving(attempt.allocation.task, self._now)
            self._effects.signals.append((attempt, stop_signal))

    def _await_fault(self, attempt: Attempt, result: ExitResult, ended_at: float) -> None:
        """Leave the outcome open for a moment, since a task can fail before its GPU's fault is logged."""
        keeps_resources = self.faults.keeps_resources(attempt, self._now)
        attempt.exit = {
            "result": dict(vars(result)),
            "ended_at": ended_at,
            "keeps_resources": keeps_resources,
        }
        attempt.note = None
        self.faults.waiting[attempt] = self._now + self.faults.rules.wait_s
        self._effects.changed_attempts.append(attempt)
        if keeps_resources:
            self.cluster.mark_leaving(attempt.allocation.task, self._now)
            return
        self.cluster.remove(attempt.allocation.task)
        attempt.job.vacated_count += 1
        self._effects.vacated = attempt
        self._changed(attempt.job)

    def _withdraw(self, attempt: Attempt) -> None:
        """Put a task back in the queue as if it had never left."""
        job = self._remove(attempt)
        job.waiting |= job.only(attempt.task)
        if not job.spec.is_array:
            job.result = NO_RESULT
        if attempt.is_cancelled:
            self._cancel_waiting(job, job.only(attempt.task))
        self._effects.withdrawn = attempt
        self._changed(job)

    def _end(self, attempt: Attempt, result: ExitResult, ended_at: float) -> None:
        job, allocation = self._remove(attempt), attempt.allocation
        job.deferral, ran_s = None, max(0, ended_at - allocation.start)
        result, state = self._judge(attempt, result, ran_s)
        account, ended_at = allocation.scheduling_class.account, allocation.start + ran_s
        charged_s = 0 if result.cause == "hardware" else ran_s
        usage = Usage(ended_at, account, 1, allocation.gpus * charged_s, allocation.slots * charged_s)
        self.ledger.charge(account, usage.gpu_s, usage.slot_s, ended_at)
        if result.cause not in CUT_SHORT:
            self.ledger.run_times.learn(allocation.scheduling_class, ran_s)
        self._effects.ended = EndedAttempt(attempt, result, state, usage)
        if state in ("pending", "error") and not job.spec.is_array:
            job.result = job.result._replace(ran_s=0 if result.cause in NEVER_RAN else ran_s)
        if state == "pending":
            job.waiting |= job.only(attempt.task)
            job.restarted |= job.only(attempt.task)
        elif state == "error":
            job.waiting |= job.only(attempt.task)
            job.errored |= job.only(attempt.task)
            if len(job.errors) < _KEPT_ERRORS:
                job.errors[attempt.task] = result.reason or "it failed"
        else:
            count_outcome(job, attempt.task, result, ended_at)
            if state != "succeeded":
                self._note_unsuccessful(job, job.only(attempt.task))
        facts = {"task": attempt.task, "attempt": attempt.number, "exit_status": result.exit_status}
        self._announce("task_ended", job, state=state, reason=result.reason, cause=result.cause, **facts)
        self._changed(job)

    def _judge(self, attempt: Attempt, result: ExitResult, ran_s: float) -> tuple[ExitResult, TaskState]:
        """Find the cause of an attempt's end and its task's next state, and note what the job is owed."""
        job = attempt.job
        if may_be_hardware(attempt, result):
            attempt.interruption = self.faults.interruption(attempt, True)
        if attempt.exit and not attempt.interruption:
            self.faults.note_own_failure(attempt, self._now)
        result, state = next_state(attempt, result)
        if state == "failed" and (retried := take_retry(attempt, result)):
            result, state = retried, "pending"
        if why := self.faults.count(attempt, result, attempt.allocation.gpus * ran_s, self._now):
            result, state = replace(result, reason=f"{result.reason}; {why}"), "failed"
            if job.waiting:
                job.errored |= job.waiting
                job.errors[job.spec.tasks[job.waiting.spans[0][0]]] = why
        if state == "pending" and result.cause == "hardware":
            job.displaced |= job.only(attempt.task)
        elif job.displaced:
            job.displaced -= job.only(attempt.task)
        if state == "pending" and (cause := attempt.interruption) and (pause_s := cause["pause_s"]):
            self.jobs.pause(job, Deferral(cause["reason"], self._now + pause_s, pause_s, has_run=True))
        return result, state

    def _remove(self, attempt: Attempt) -> Job:
        if attempt.is_vacated:
            attempt.job.vacated_count -= 1
        else:
            self.cluster.remove(attempt.allocation.task)
        self.faults.waiting.pop(attempt, None)
        self._warned.pop(attempt, None)
        del attempt.job.running[attempt.task]
        return attempt.job

    def _cancel_waiting(
        self, job: Job, tasks: TaskSet, reason: str | None = None, cause: Cause | None = None
    ) -> None:
        if count := len(tasks := tasks & job.waiting):
            job.waiting, job.errored = job.waiting - tasks, job.errored - tasks
            job.outcomes["cancelled"] = job.outcomes.get("cancelled", 0) + count
            self._note_unsuccessful(job, tasks)
            if job.result.ended_at:
                job.result = job.result._replace(ended_at=None)
            if reason and job.result.failed_task is None:
                job.result = job.result._replace(reason=reason, cause=cause)

    def _cancel_unmet(self, job: Job, unmet: Unmet) -> None:
        self._cancel_waiting(job, unmet.tasks, unmet.reason, "dependency")

    def _note_unsuccessful(self, job: Job, tasks: TaskSet) -> None:
        if job.id in self.jobs.followers:
            self._unsuccessful[job.id] = self._unsuccessful.get(job.id, NO_TASKS) | tasks

    def _changed(self, job: Job) -> None:
        """Finish the job if it has no task left, and update the jobs that depend on it, however deep."""
        due = {job.id: job}
        while due:
            _, job = due.popitem()
            self._effects.changed_jobs[job.id] = job
            if job.waiting or job.running:
                self.jobs.update_backlog(job)
            else:
                self._finish(job)
            if job.id in self.jobs.children:
                due |= self._update_children(job)

    def _update_children(self, job: Job) -> dict[int, Job]:
        """Returns those that have changed."""
        changed, unsuccessful = {}, self._unsuccessful.pop(job.id, NO_TASKS)
        children = (self.jobs.children if job.ended_at else self.jobs.followers).get(job.id, ())
        for child in [self.jobs[each] for each in children]:
            before = sum(map(len, child.parents.values()))
            if unmet := follow_parent(child, job, unsuccessful):
                self._cancel_unmet(child, unmet)
            if not any(job.id in parents for parents in child.parents.values()):
                self.jobs.unlink(job.id, child.id)
            if unmet or sum(map(len, child.parents.values())) < before:
                changed[child.id], self._effects.needs_cycle = child, True
            else:
                self.jobs.update_backlog(child)
        return changed

    def _finish(self, job: Job) -> None:
        self.jobs.unindex(job)
        del self.jobs[job.id]
        job.final_state = worst_outcome(job)
        job.ended_at = job.result.ended_at or max(self._now, job.submitted_at)
        job.held, job.held_by_manager, job.parents, job.retried = NO_TASKS, NO_TASKS, {}, {}
        job.displaced = NO_TASKS
        self._announce("ended", job, state=job.final_state)

    def _announce(self, kind: str, job: Job, **facts: object) -> None:
        self._effects.notices.append({"type": kind, "job": job.id, "owner": job.owner, **facts})
