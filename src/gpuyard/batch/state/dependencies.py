"""What the progress of a job means for the jobs that wait for it."""

from typing import NamedTuple

from gpuyard.batch.state.job import Dependency, Job
from gpuyard.jobs.task_ranges import NO_TASKS, TaskSet


class Unmet(NamedTuple):
    """The tasks of a job that can never start, because of how a job that they waited for has ended."""

    tasks: TaskSet
    reason: str


def counterparts(tasks: TaskSet, parent: Job, child: Job) -> TaskSet:
    """The child's tasks that have the same numbers as these tasks of the parent."""
    if parent.spec.tasks == child.spec.tasks:
        return tasks
    return TaskSet.within(child.spec.tasks, tasks.numbers(parent.spec.tasks))


def follow_parent(child: Job, parent: Job, unsuccessful: TaskSet) -> Unmet | None:
    """Drop the child's dependencies on the parent that now hold, and return what can no longer start.

    `unsuccessful` are the parent's tasks that have failed or been cancelled since the last call.
    """
    unmet, has_ended = None, parent.ended_at is not None
    for kind in [kind for kind, parents in child.parents.items() if parent.id in parents]:
        named = child.parents[kind][parent.id]
        if named is None:
            is_over, has_failed = has_ended, has_ended and parent.state != "succeeded"
        else:
            is_over, has_failed = not parent.has_unfinished(named), bool(named & unsuccessful)
        label = f"{parent.id}.{named.format(parent.spec.tasks)}" if named else parent.id
        match kind:
            case "after_start":
                is_over = not _not_started(parent) & (named or parent.spec.all_tasks)
            case "after_ok" if has_failed:
                unmet = Unmet(child.waiting, f"job {label}, which it waited for, did not succeed")
            case "after_failure" if has_failed:
                is_over = True
            case "after_failure" if is_over:
                unmet = Unmet(child.waiting, f"job {label}, whose failure it waited for, succeeded")
            case "after_each_ok" if not unmet and (lost := counterparts(unsuccessful, parent, child)):
                unmet = Unmet(lost, f"tasks of job {parent.id}, which it followed, did not succeed")
        if is_over:
            _drop(child, kind, parent.id)
    return unmet


def _not_started(job: Job) -> TaskSet:
    starting = [job.spec.tasks.index(task) for task, each in job.running.items() if not each.may_have_run]
    return (job.waiting | (TaskSet.of(starting) if starting else NO_TASKS)) - job.restarted


def _drop(child: Job, kind: Dependency, parent: int) -> None:
    del child.parents[kind][parent]
    if not child.parents[kind]:
        del child.parents[kind]
