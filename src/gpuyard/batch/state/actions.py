"""Which tasks of a job a user's action applies to, and whether it would undo a manager's."""

from gpuyard.batch.state.attempt import Attempt
from gpuyard.batch.state.job import Job
from gpuyard.common.errors import RefusedError
from gpuyard.jobs.task_ranges import NO_TASKS, TaskSet
from gpuyard.jobs.types import Action


def undoes_a_managers_action(action: Action, job: Job, tasks: TaskSet, attempts: list[Attempt]) -> bool:
    if action == "release":
        return job.has_unfinished(job.held_by_manager & tasks)
    return action in ("resume", "requeue", "signal") and any(
        each.is_suspended_by_manager for each in attempts
    )


def affected_attempts(action: Action, job: Job, tasks: TaskSet) -> list[Attempt]:
    attempts = job.running_among(tasks)
    match action:
        case "cancel" | "hold":
            return attempts
        case "release":
            return [each for each in attempts if job.held & job.only(each.task)]
        case "clear":
            return []
        case "signal":
            return [each for each in attempts if each.may_have_run and not each.exit]
        case "requeue":
            # A task may ask for this in answer to the signal that stops it.
            return [each for each in attempts if not each.is_cancelled]
    return [each for each in attempts if not (each.stop_signal or each.exit)]


def affected_by(action: Action, job: Job, tasks: TaskSet) -> tuple[TaskSet, list[Attempt]]:
    """The waiting tasks and the attempts, among `tasks`, that the action would change."""
    attempts = affected_attempts(action, job, tasks) if job.running else []
    match action:
        case "cancel" | "hold":
            return job.waiting & tasks, attempts
        case "release":
            return job.waiting & tasks & job.held, attempts
        case "clear":
            return job.errored & tasks, attempts
    if not attempts:
        raise RefusedError(f"job {job.id} is not running")
    if action == "requeue" and not job.spec.scheduling_class.rerunnable:
        raise RefusedError(f"job {job.id} is not rerunnable; `qalter -r y {job.id}` makes it so")
    return NO_TASKS, attempts
