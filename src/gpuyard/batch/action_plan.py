"""`ActionPlan`: the tasks that a caller's action may change, and the answer for each job that was named."""

from collections import defaultdict
from typing import Literal, TypedDict

from gpuyard.batch.caller import Caller
from gpuyard.batch.runner import Runner
from gpuyard.batch.state.actions import affected_by, undoes_a_managers_action
from gpuyard.batch.state.attempt import Attempt
from gpuyard.batch.state.job import Job
from gpuyard.common.errors import ForbiddenError, GpuyardError, RefusedError
from gpuyard.jobs.task_ranges import TaskSet, parse_tasks
from gpuyard.jobs.types import Action

HoldKind = Literal["user", "manager"]
"""An owner can release a user's hold, and only a manager can release a manager's."""


class ActionResult(TypedDict, total=False):
    """What an action did to one job. It has either `error`, or the keys after that."""

    selector: str
    job: int | None
    error: str
    array: bool
    whole: bool
    partial: bool
    waiting: str
    running: list[int]


class ActionPlan:
    def __init__(self, action: Action, hold: HoldKind | None, caller: Caller, runner: Runner) -> None:
        self._action, self._hold, self._caller, self._runner = action, hold, caller, runner
        self.tasks = defaultdict[bool, dict[int, TaskSet]](dict)
        """By whether the caller acts on them as a manager, and then by job."""

    def add(self, selector: str, job: Job | None, numbers: str) -> ActionResult:
        """`numbers` is the range of tasks that the selector names, if any."""
        if job is None:
            return {"selector": selector, "job": None, "error": f"no job {selector} is pending or running"}
        action, hold, is_own = self._action, self._hold, job.owner == self._caller.name
        try:
            if not is_own:
                self._caller.authorize(job, action)
            tasks = job.spec.all_tasks
            if numbers:
                tasks = TaskSet.within(job.spec.tasks, parse_tasks(numbers).ranges)
            if numbers and not job.has_unfinished(tasks):
                error = f"no task {selector} is pending or running"
                return {"selector": selector, "job": None, "error": error}
            if action == "release" and hold == "manager" and not (tasks := tasks & job.held_by_manager):
                raise RefusedError(f"job {job.id} has no manager's hold; `qrls {job.id}` lifts its owner's")
            waiting, attempts = affected_by(action, job, tasks)
            if action != "cancel":
                self._check(job, tasks, attempts)
        except GpuyardError as error:
            return {"selector": selector, "job": job.id, "error": str(error)}
        planned = self.tasks[hold == "manager" if hold else not is_own]
        if job.id in planned:
            waiting, tasks = waiting - planned[job.id], tasks | planned[job.id]
        planned[job.id] = tasks
        return result_of(selector, job, numbers, waiting, attempts)

    def _check(self, job: Job, tasks: TaskSet, attempts: list[Attempt]) -> None:
        action = self._action
        for attempt in attempts if action == "signal" else ():
            self._runner.check_reachable(attempt)
        if not undoes_a_managers_action(action, job, tasks, attempts):
            return
        if not self._caller.is_manager:
            raise ForbiddenError(f"denied: a manager has stopped job {job.id}; ask a manager to {action} it")
        if self._hold == "user":
            raise RefusedError(f"job {job.id} has a manager's hold; `qrls -h o {job.id}` lifts it")


def result_of(
    selector: str, job: Job, numbers: str, waiting: TaskSet, attempts: list[Attempt]
) -> ActionResult:
    is_array = job.spec.is_array
    return {
        "selector": selector,
        "job": job.id,
        "array": is_array,
        "whole": not numbers or not is_array,
        "partial": waiting.spans != job.waiting.spans or len(attempts) < len(job.running),
        "waiting": waiting.format(job.spec.tasks) if is_array else "1" if waiting.spans else "",
        "running": sorted([each.task for each in attempts]) if attempts else [],
    }
