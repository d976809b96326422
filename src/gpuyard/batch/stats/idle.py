"""`IdlePolicy`: warns the owners of jobs that leave their GPUs unused, and frees those GPUs for others."""

import logging
import time

from gpuyard.batch.config.server import QueueConfig
from gpuyard.batch.dispatcher import Dispatcher
from gpuyard.batch.stats.recorder import LiveRecord
from gpuyard.batch.views.throttle import Throttle
from gpuyard.common.units import format_duration
from gpuyard.jobs.types import IDLE_WARNING, AttemptId
from gpuyard.scheduler.reclaiming import needed_by_others
from gpuyard.scheduler.schedule import schedule

log = logging.getLogger(__name__)

# A task that was told to end is waited for this much longer than any grace period.
_LEAVING_S = 60
_REQUEUE_PAUSE_S = 5


class IdlePolicy:
    def __init__(self, dispatcher: Dispatcher) -> None:
        self._dispatcher = dispatcher
        self._overdue: dict[AttemptId, LiveRecord] = {}
        self._quiet_until: dict[int, float] = {}
        """By array, so that its tasks do not each send a notice."""
        self._throttle = Throttle(cheap_s=0.01)

    def check(self, live: LiveRecord, queue: QueueConfig) -> None:
        """Call it after each of the attempt's samples."""
        record, now = live.record, time.time()
        idle_s = live.idle_s(now) if queue.idle_warn else 0
        if not queue.idle_warn or idle_s < queue.idle_warn:
            live.idle_warning = record.warned_at_idle_s = None
            return
        live.idle_warning = _warning(idle_s, queue)
        if record.warned_at_idle_s is None:
            record.warned_at_idle_s = idle_s
            self._dispatcher.stats.save_soon(live)
            self._warn(live, now + queue.idle_warn)
        if _is_overdue(live, queue, now):
            self._overdue[live.attempt.id] = live

    def _warn(self, live: LiveRecord, quiet_until: float) -> None:
        dispatcher, job, now = self._dispatcher, live.attempt.job, time.time()
        log.info("job %s of %s: %s", live.attempt.label, job.owner, live.idle_warning)
        self._quiet_until = {each: until for each, until in self._quiet_until.items() if until > now}
        if job.id not in self._quiet_until:
            self._quiet_until[job.id] = quiet_until
            dispatcher.notifier.warn_of_idle_gpus(job, live.idle_warning or "", dispatcher.config)

    def reclaim(self) -> None:
        """Stop the overdue attempts on whose GPUs another job would start."""
        dispatcher, now = self._dispatcher, time.time()
        state, config = dispatcher.state, dispatcher.config
        if not (self._overdue and self._throttle.is_due):
            return
        self._overdue = {key: live for key, live in self._overdue.items() if self._may_stop(live, now)}
        if not (self._overdue and state.jobs.backlog) or dispatcher.problem:
            return
        # The GPUs that are coming free may be enough.
        patience_s = max(config.max_grace_s, config.kill_grace_s) + _LEAVING_S
        if any(
            each.is_leaving and each.gpus and now < each.end + patience_s for each in state.cluster.by_end
        ):
            return
        began, without = time.thread_time(), state.cluster.copy()
        by_task = {
            live.attempt.allocation.task: live
            for live in sorted(self._overdue.values(), key=lambda live: live.idle_s(now))
            if live.attempt.allocation.task in state.cluster.grants_on(live.attempt.host_grants[0].node)
        }
        idle = [without.remove(task) for task in by_task]
        carryover = dispatcher.decision.carryover
        starts = schedule(state.jobs.backlog, without, dispatcher.policy, state.ledger, now, carryover).starts
        for allocation in needed_by_others(idle, starts, without):
            live = by_task[allocation.task]
            reason = (
                f"its GPUs were idle for {format_duration(live.idle_s(now))}, and another job needed them"
            )
            requeue = config.queues[allocation.scheduling_class.account.queue].idle_action == "requeue"
            pause_s = config.kill_grace_s + _REQUEUE_PAUSE_S
            dispatcher.interrupt(live.attempt, "idle", reason, requeue=requeue, pause_s=pause_s)
        self._throttle.note_cost(time.thread_time() - began)

    def _may_stop(self, live: LiveRecord, now: float) -> bool:
        attempt = live.attempt
        queue = self._dispatcher.config.queues.get(attempt.job.spec.account.queue)
        return bool(
            queue and not attempt.stop_signal and not attempt.is_suspended and _is_overdue(live, queue, now)
        )


def _is_overdue(live: LiveRecord, queue: QueueConfig, now: float) -> bool:
    """The owner gets the whole time between the warning and the stop, even if the policy came later."""
    warned_at_s = live.record.warned_at_idle_s
    if warned_at_s is None or not (queue.idle_warn and queue.idle_stop):
        return False
    return live.idle_s(now) >= max(queue.idle_stop, warned_at_s + queue.idle_stop - queue.idle_warn)


def _warning(idle_s: float, queue: QueueConfig) -> str:
    text = f"{IDLE_WARNING} {format_duration(idle_s)}"
    if not queue.idle_stop:
        return f"{text}; end it if it no longer needs them"
    return f"{text}; from {format_duration(queue.idle_stop)} on, it is stopped when another job needs them"
