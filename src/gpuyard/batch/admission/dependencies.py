"""Finding the jobs that a job is to wait for."""

import re
from fnmatch import fnmatchcase
from typing import NamedTuple

from gpuyard.batch.dispatcher import Dispatcher
from gpuyard.batch.state.active_jobs import is_id
from gpuyard.batch.state.dependencies import Unmet, follow_parent
from gpuyard.batch.state.job import DEPENDENCIES, TASK_BY_TASK, Dependency, Job, JobSpec, Parents
from gpuyard.common.errors import NotFoundError, RefusedError
from gpuyard.common.json_types import Json
from gpuyard.jobs.task_ranges import NO_TASKS, TaskSet, parse_tasks


class Dependencies(NamedTuple):
    parents: Parents
    """The dependencies that do not hold yet."""
    unmet: Unmet | None


class _Named(NamedTuple):
    job: Job
    tasks: TaskSet | None
    """None stands for the whole job."""


def find_dependencies(
    dispatcher: Dispatcher, spec: JobSpec, given: Json, itself: int | None = None
) -> Dependencies:
    """`given` holds the options that are new. A job that those name must have existed."""
    # The job has no id yet. This one goes through all that has happened to its parents so far.
    child, owner = Job(0, "", spec, 0, spec.all_tasks), spec.account.user
    parents: dict[int, Job] = {}
    for kind in DEPENDENCIES:
        for word in map(str, getattr(spec.options, kind)):
            found = [each for each in _find(dispatcher, word, owner) if each.job.id != itself]
            if not found:
                _check_may_be_missing(dispatcher, kind, word, owner, given)
            for job, tasks in found:
                _check_parent(kind, job, tasks, spec)
                earlier = child.parents.setdefault(kind, {}).get(job.id, NO_TASKS)
                child.parents[kind][job.id] = None if tasks is None or earlier is None else earlier | tasks
                parents[job.id] = job
    unmet = None
    for job in parents.values():
        needs_outcomes = job.id in child.parents.get("after_each_ok", ()) or any(
            each.get(job.id) for each in child.parents.values()
        )
        unsuccessful = dispatcher.store.history.unsuccessful_tasks(job) if needs_outcomes else NO_TASKS
        if more := follow_parent(child, job, unsuccessful):
            unmet = Unmet(more.tasks | unmet.tasks, more.reason) if unmet else more
    if itself is not None:
        _check_no_cycle(dispatcher, itself, child.parent_ids)
    return Dependencies(child.parents, unmet)


def _find(dispatcher: Dispatcher, word: str, owner: str) -> list[_Named]:
    """The active jobs that the word names, or else the latest one that has ended."""
    if active := dispatcher.state.jobs.find(word, owner):
        return [_Named(job, None) for job in active]
    with_tasks = re.fullmatch(r"([0-9]{1,18})\.([0-9][0-9,:-]*)", word)
    if not (with_tasks or is_id(word)):
        ended = dispatcher.store.history.find(word, owner)
        return [_Named(ended, None)] if ended else []
    try:
        job, task = dispatcher.find_task(int(with_tasks[1] if with_tasks else word))
    except NotFoundError:
        return []
    if not with_tasks:
        return [_Named(job, None if task is None else job.only(task))]
    tasks = TaskSet.within(job.spec.tasks, parse_tasks(with_tasks[2]).ranges) & job.spec.all_tasks
    return [_Named(job, tasks)] if tasks else []


def _check_may_be_missing(
    dispatcher: Dispatcher, kind: Dependency, word: str, owner: str, given: Json
) -> None:
    """Refuse to wait for a job that never existed, since the new job would start at once."""
    if kind in ("after_ok", "after_each_ok", "after_failure"):
        outcome = "failure" if kind == "after_failure" else "success"
        raise RefusedError(
            f'there is no job "{word}" whose {outcome} could be waited for; see `gpuyard jobs --all`'
        )
    if kind in given and not given.get("allow_unknown_jobs") and not _matches_ended(dispatcher, word, owner):
        raise RefusedError(f'there is no job "{word}" to wait for; see `gpuyard jobs --all`')


def _matches_ended(dispatcher: Dispatcher, pattern: str, owner: str) -> bool:
    names = dispatcher.store.history.names(owner) if set(pattern) & set("*?[") else ()
    return any(fnmatchcase(name, pattern) for name in names)


def _check_parent(kind: Dependency, job: Job, tasks: TaskSet | None, spec: JobSpec) -> None:
    if kind in TASK_BY_TASK and tasks is not None:
        raise RefusedError(f"to wait task by task, name the whole array {job.id}")
    if kind == "after_each" and not job.ended_at and job.spec.tasks != spec.tasks:
        raise RefusedError(
            "This array job must have the same range of sub-tasks as the dependent array job "
            "specified with -hold_jid_ad"
        )
    if kind == "after_each_ok":
        theirs = TaskSet.within(spec.tasks, job.spec.all_tasks.numbers(job.spec.tasks))
        if alone := spec.all_tasks - theirs:
            first = spec.tasks[alone.spans[0][0]]
            raise RefusedError(f"job {job.id} has no task {first} to follow; give both arrays the same tasks")
    # Slurm accepts such a job, and scripts count on getting its id.
    is_lost = kind == "after_ok" and tasks is None and job.final_state not in (None, "succeeded")
    if is_lost and spec.options.kind != "slurm":
        raise RefusedError(f"job {job.id} did not succeed, so a job that needs its success could never run")


def _check_no_cycle(dispatcher: Dispatcher, job: int, parents: set[int]) -> None:
    descendants, due = set[int](), [job]
    while due:
        new = dispatcher.state.jobs.children.get(due.pop(), set()) - descendants
        descendants |= new
        due += new
    if both := descendants & parents:
        raise RefusedError(f"job {min(both)} waits for job {job}, so the two would wait for each other")
