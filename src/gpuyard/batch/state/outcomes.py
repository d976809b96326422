"""What the end of an attempt means for its task, and the end of a task for its job."""

from dataclasses import replace

from gpuyard.batch.state.attempt import Attempt
from gpuyard.batch.state.events import TaskState
from gpuyard.batch.state.job import Job
from gpuyard.jobs.types import ExitResult, State

MAX_ATTEMPTS = 1000
_WORST_FIRST: tuple[State, ...] = ("failed", "cancelled", "succeeded")


def next_state(attempt: Attempt, result: ExitResult) -> tuple[ExitResult, TaskState]:
    """The result with its cause filled in, and the state to which the task goes."""
    spec = attempt.job.spec
    # A task that succeeded before the signal came has nothing to lose.
    if (interruption := attempt.interruption) and result.state != "succeeded":
        # An owner who asks for retries has said that the task is safe to run twice.
        is_retried = interruption["cause"] == "hardware" and spec.options.retries
        may_rerun = spec.scheduling_class.rerunnable or is_retried or asks_to_run_again(attempt, result)
        result = replace(result, cancelled=False, cause=interruption["cause"], reason=interruption["reason"])
        return _again(attempt, result) if interruption["requeue"] and may_rerun else (result, "failed")
    # A task that is warned may save its work and exit by itself, with any status.
    is_interrupted = result.cancelled or result.cause == "lost" or attempt.warned_until is not None
    if attempt.requeue_cause == "preempted" and is_interrupted:
        reason = "a job of higher priority needed its place"
        return replace(result, cause="preempted", reason=reason), "pending"
    if attempt.requeue_cause == "rerun":
        return _again(attempt, replace(result, cause="rerun", reason=None))
    if attempt.is_cancelled:
        return result, result.state
    if _is_requeued_at_limit(attempt, result):
        reason = result.reason or "it ended after the warning of its run time's end"
        return _again(attempt, replace(result, cause="runtime", reason=reason))
    action = spec.dialect.exit_action(result)
    if action and not result.cause:
        result = replace(result, cause=action, reason=f"exit_status of job start = {result.exit_status}")
    if action == "error":
        return result, "error"
    if action == "rerun" or (result.cause == "lost" and spec.scheduling_class.rerunnable):
        return _again(attempt, result)
    return result, result.state


def asks_to_run_again(attempt: Attempt, result: ExitResult) -> bool:
    return attempt.job.spec.dialect.exit_action(result) == "rerun" or _is_requeued_at_limit(attempt, result)


def _is_requeued_at_limit(attempt: Attempt, result: ExitResult) -> bool:
    has_saved = result.was_warned and not result.cause and not result.cancelled
    return attempt.job.spec.options.requeue_at_limit and (result.cause == "runtime" or has_saved)


def _again(attempt: Attempt, result: ExitResult) -> tuple[ExitResult, TaskState]:
    if attempt.number % MAX_ATTEMPTS == 0:
        return replace(result, reason=f"it has run {attempt.number} times"), "error"
    return result, "pending"


def take_retry(attempt: Attempt, result: ExitResult) -> ExitResult | None:
    """Use up one of a failed task's retries. Returns its result with that noted, or None if it has none."""
    job, most = attempt.job, attempt.job.spec.options.retries
    if attempt.is_cancelled or attempt.interruption or (used := job.retried.get(attempt.task, 0) + 1) > most:
        return None
    job.retried[attempt.task] = used
    return replace(result, reason=f"{result.reason or 'it failed'}; retry {used} of {most} follows")


def worst_outcome(job: Job) -> State:
    return next(filter(job.outcomes.get, _WORST_FIRST), "succeeded")


def count_outcome(job: Job, task: int, result: ExitResult, ended_at: float) -> None:
    """An array takes its status from its first failed task, or else from its first cancelled one."""
    worst, first = worst_outcome(job), job.result.failed_task
    job.outcomes[result.state] = job.outcomes.get(result.state, 0) + 1
    job.retried.pop(task, None)
    job.result = job.result._replace(ended_at=ended_at)
    if result.state == "succeeded" and job.result.cause == "dependency":
        return
    if first is None or (_WORST_FIRST.index(result.state), task) < (_WORST_FIRST.index(worst), first):
        job.result = job.result._replace(
            exit_status=result.exit_status,
            signal=result.signal,
            reason=result.reason,
            cause=result.cause,
            failed_task=None if result.state == "succeeded" else task,
        )
