"""`JobService`: the commands that one caller may give the queue."""

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

from gpuyard.batch.action_plan import ActionPlan, ActionResult, HoldKind, result_of
from gpuyard.batch.admission.changes import admit_again
from gpuyard.batch.admission.checks import admit, hosts_with
from gpuyard.batch.admission.dependencies import Dependencies, find_dependencies
from gpuyard.batch.admission.request import JobOptions
from gpuyard.batch.admission.reruns import RerunRequest, kept_launch, plan_rerun
from gpuyard.batch.admission.resolve import CannotRunError
from gpuyard.batch.caller import Caller
from gpuyard.batch.dispatcher import Dispatcher
from gpuyard.batch.runner import TerminalInput, TravellingFolders
from gpuyard.batch.selection import select_jobs
from gpuyard.batch.state.active_jobs import is_id
from gpuyard.batch.state.events import ActionRequested, AdmittedJob, JobAltered, JobsSubmitted
from gpuyard.batch.state.job import DEPENDENCIES, Job, JobSpec
from gpuyard.common.errors import ForbiddenError, NotFoundError, RefusedError, StorageError
from gpuyard.common.json_types import Json
from gpuyard.jobs.resource_lists import split_resources
from gpuyard.jobs.task_ranges import NO_TASKS
from gpuyard.jobs.types import Action, Delivery, StopSignal


class Submission(NamedTuple):
    name: str
    options: JobOptions
    launch: Json
    """The fields of `LaunchSpec` that were given."""
    key: str | None = None


class JobService:
    def __init__(self, dispatcher: Dispatcher, caller: Caller) -> None:
        self._dispatcher, self.caller = dispatcher, caller

    async def check(self, options: JobOptions) -> tuple[JobSpec, list[str]]:
        """Admit a job without storing it. Returns its spec and any warnings."""
        dispatcher = self._dispatcher
        if options.priority > 0 and not self.caller.is_manager:
            raise ForbiddenError("job rejected: positive submission priority requires operator privileges")
        try:
            return admit(options, self.caller.user, dispatcher)
        except CannotRunError:
            # A driver may have been installed since the last scan.
            await dispatcher.runner.node_source.refresh(dispatcher.config)
            return admit(options, self.caller.user, dispatcher)

    def hosts_with(self, resources: str) -> dict[str, list[str]]:
        """For each queue, the hosts that have the resources of a `-l` list, whether or not they are free."""
        return hosts_with(split_resources(resources), self.caller.user, self._dispatcher)

    async def submit(self, submissions: Sequence[Submission]) -> tuple[list[int], list[str]]:
        """Store all of the jobs or none. Returns their ids and any warnings."""
        dispatcher = self._dispatcher
        if None not in (known := self._known_ids(submissions)):
            return [job for job in known if job], []
        # Submissions that share one `options` object are admitted once.
        specs, warnings = dict[int, JobSpec](), list[str]()
        for key, options in {id(each.options): each.options for each in submissions}.items():
            specs[key], more = await self.check(options)
            warnings += more
        for each in submissions:
            warnings += dispatcher.runner.validate_launch(specs[id(each.options)].settings, each.launch)
        if isinstance(runner := dispatcher.runner, TravellingFolders):
            for each in submissions:
                warnings += runner.check_folder(self.caller.user, each.launch)
        if any(spec.request.gpus for spec in specs.values()):
            await dispatcher.runner.node_source.refresh_idle_gpus()

        def store() -> list[int]:
            if len(dispatcher.state.jobs) + len(submissions) > (most := dispatcher.config.max_jobs):
                raise RefusedError(
                    f"the queue is at its limit of {most} jobs; wait, use arrays, or raise max_jobs"
                )
            found = {
                key: find_dependencies(dispatcher, spec, spec.given_options) for key, spec in specs.items()
            }
            ids, new = self._known_ids(submissions), []
            for (name, options, launch, key), job in zip(submissions, ids, strict=True):
                if not job:
                    parents, unmet = found[id(options)]
                    new.append(AdmittedJob(name, specs[id(options)], parents, launch, key, unmet))
            added = (job.id for job, _ in dispatcher.apply(JobsSubmitted(new)).added_jobs)
            return [job or next(added) for job in ids]

        return await dispatcher.execute(store), list(dict.fromkeys(warnings))

    def _known_ids(self, submissions: Sequence[Submission]) -> list[int | None]:
        """For each submission, the job that was stored earlier under its idempotency key."""
        keys = [each.key for each in submissions if each.key]
        jobs = self._dispatcher.store.jobs_with_keys(self.caller.name, keys)
        return [jobs.get(each.key or "") for each in submissions]

    def rerun_needs(self, job_id: int) -> Json:
        """The variables whose values a rerun needs, and the job's folder if the cluster got a copy of it."""
        fields, variables = kept_launch(self._dispatcher.store, self._own_job(job_id))
        return {"variables": variables, "copied_folder": fields["cwd"] if fields.get("folder_key") else None}

    async def rerun(self, job_id: int, request: RerunRequest, key: str | None) -> tuple[int, list[str]]:
        """Submit a copy of a job. Returns the new id and any warnings."""
        job = self._own_job(job_id)
        options, launch, warnings = plan_rerun(self._dispatcher.store, job, request)
        (new,), more = await self.submit([Submission(job.name, options, launch, key)])
        return new, warnings + more

    def _own_job(self, job_id: int) -> Job:
        # Not even a manager may rerun it, since the owner's script would then run as the manager.
        if (job := self._dispatcher.job(job_id)).owner != self.caller.name:
            raise ForbiddenError(f"job {job.id} belongs to {job.owner}; only its owner may rerun it")
        return job

    async def act(
        self,
        action: Action,
        selectors: Sequence[str],
        users: Sequence[str],
        stop_signal: StopSignal,
        hold: HoldKind | None = None,
        delivery: Delivery | None = None,
    ) -> list[ActionResult]:
        """Returns a result for each job, and for each selector that names none.

        Without `hold`, a hold on another user's job is a manager's, and a release lifts either kind.
        """
        if hold == "manager":
            self.caller.require_manager(f"{action} {' '.join((*selectors, *users))}")
        dispatcher = self._dispatcher

        def apply() -> list[ActionResult]:
            plan = ActionPlan(action, hold, self.caller, dispatcher.runner)
            results = [plan.add(*each) for each in select_jobs(dispatcher, self.caller, selectors, users)]
            for is_by_manager, tasks in plan.tasks.items():
                dispatcher.apply(ActionRequested(action, tasks, stop_signal, None, is_by_manager, delivery))
            return results

        try:
            return await dispatcher.execute(apply)
        except StorageError:
            # A full disk must not keep anyone from ending the job that fills it.
            jobs = [dispatcher.state.jobs.get(int(word)) if is_id(word) else None for word in selectors]
            running = [job for job in jobs if job and job.running and not job.waiting]
            if action != "cancel" or users or len(running) < len(jobs):
                raise
        for job in running:
            self.caller.authorize(job, action)
            for attempt in job.running.values():
                dispatcher.runner.signal(attempt, stop_signal)
        return [result_of(str(job.id), job, "", NO_TASKS, [*job.running.values()]) for job in running]

    async def cancel(self, job: int, stop_signal: StopSignal) -> None:
        """Cancel one job. It is no error if that has ended."""
        if not self.caller.is_manager:
            self.caller.authorize(self._dispatcher.job(job), "cancel")
        await self.act("cancel", [str(job)], [], stop_signal)

    async def modify(self, job_id: int, name: str | None, changes: Json, launch_changes: Json) -> list[str]:
        """Change fields of a job's `JobOptions` and `LaunchSpec`. Returns any warnings."""
        dispatcher = self._dispatcher

        def apply() -> list[str]:
            if not (job := dispatcher.state.jobs.get(job_id)):
                raise NotFoundError(f'denied: job "{job_id}" does not exist')
            self.caller.authorize(job, "alter")
            launch = replace(dispatcher.store.launch(job.id), **launch_changes)
            spec, warnings = admit_again(job, changes, self.caller, dispatcher) if changes else (job.spec, [])
            parents, unmet = Dependencies(job.parents, None)
            if changes.keys() & set(DEPENDENCIES):
                parents, unmet = find_dependencies(dispatcher, spec, changes, job.id)
            dispatcher.apply(JobAltered(job.id, name or job.name, spec, parents, launch, unmet))
            return warnings

        return await dispatcher.execute(apply)

    def type_into(self, job_id: int, typed: bytes, size: tuple[int, int] | None) -> bool:
        """Pass input to a job's terminal. Returns whether the job is running."""
        job, runner = self._dispatcher.job(job_id), self._dispatcher.runner
        # Not even a manager may, since that would be to act as the owner.
        if job.owner != self.caller.name:
            raise ForbiddenError(f"job {job.id} belongs to {job.owner}; only its owner may type into it")
        for attempt in job.running.values():
            if not isinstance(runner, TerminalInput):
                raise RefusedError(
                    "on one machine a job opens its terminal itself; see `stdin` in the submission"
                )
            runner.feed(attempt, typed, size)
        return bool(job.running)
