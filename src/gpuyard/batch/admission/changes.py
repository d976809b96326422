"""Admitting a job again, after some of its options have been changed."""

import math
import time
from collections.abc import Callable
from dataclasses import replace
from functools import partial

from gpuyard.batch.admission.checks import admit, is_model
from gpuyard.batch.admission.request import JobOptions
from gpuyard.batch.caller import Caller
from gpuyard.batch.config.server import Config
from gpuyard.batch.config.users import find_user
from gpuyard.batch.dispatcher import Dispatcher
from gpuyard.batch.state.job import Job, JobSpec
from gpuyard.common.errors import ForbiddenError, RefusedError
from gpuyard.common.json_types import Json
from gpuyard.jobs.resource_lists import RESOURCE_FIELDS
from gpuyard.jobs.resources import GPU_TRAITS, STANDARD_NAMES, interpret
from gpuyard.scheduler.cluster import Allocation, Cluster


def admit_again(job: Job, changes: Json, caller: Caller, dispatcher: Dispatcher) -> tuple[JobSpec, list[str]]:
    old, config = job.spec, dispatcher.config
    if changes.get("priority", old.options.priority) > old.options.priority and not caller.is_manager:
        raise ForbiddenError(f'denied: "{caller.name}" must be operator to increase job priority')
    fields = old.given_options
    if "resources" in changes:
        fields = with_resources(
            fields, changes["resources"], config, partial(is_model, dispatcher.state.cluster)
        )
    try:
        options = JobOptions.model_validate(
            fields | {field: value for field, value in changes.items() if field != "resources"}
        )
    except ValueError as error:
        raise RefusedError("the changes do not go with the rest of the job; submit it anew") from error
    if job.running and "queues" not in changes:
        options.queues = options.queues or [old.account.queue]
    # A manager may give a job more time than its queue allows, and the job keeps that through later changes.
    may_exceed = bool(job.running) and "queues" not in changes
    spec, warnings = admit(options, find_user(job.owner, config), dispatcher, may_exceed)
    if old.request.gpus and not spec.request.gpus and not (changes.get("resources") or "gpus" in changes):
        raise RefusedError(f"denied: job {job.id} would lose its GPUs; say how many it needs with -l gpu=N")
    if job.running:
        _check_running(job, spec, next(iter(changes.get("resources") or changes)), caller)
    for attempt in job.running.values() if spec.request.runtime_s != old.request.runtime_s else ():
        dispatcher.runner.check_reachable(attempt)
        _check_windows(attempt.allocation, spec.request.runtime_s, dispatcher.state.cluster)
    return spec, warnings


def _check_windows(running: Allocation, runtime_s: int | None, cluster: Cluster) -> None:
    end, nodes = running.start + (runtime_s or math.inf), {grant.node for grant in running.grants}
    for window in cluster.windows_against(running.scheduling_class.account, time.time(), end):
        if running.end <= window.start and nodes & window.nodes:
            raise RefusedError(f"job {running.task.job} would run into {window}; give it less time")


def _check_running(job: Job, new: JobSpec, changed: str, caller: Caller) -> None:
    old, old_limit = job.spec, job.spec.request.runtime_s
    if (replace(new.request, runtime_s=old_limit), new.account) != (old.request, old.account):
        raise RefusedError(f'denied: can\'t change consumable resource request "{changed}" of running job')
    if (new.options.warning, new.options.grace_s) != (old.options.warning, old.options.grace_s):
        raise RefusedError(f"denied: job {job.id} runs, so its warning and grace period can't change")
    if (new.request.runtime_s or math.inf) > (old_limit or math.inf):
        if not caller.is_manager:
            raise ForbiddenError(f"denied: job {job.id} runs, so only a manager may extend its run time")
        caller.require_manager(f"extend job {job.id} to {new.request.runtime_s or 'unlimited'} s")


def with_resources(
    given: Json, resources: dict[str, str], config: Config, is_model: Callable[[str], bool]
) -> Json:
    """Return the job's options with the new list in place of the old, and of the fields that stand for it.

    Its GPUs, cores, image and counted resources stay unless the new list names them, because a job
    would start without them and could still succeed.
    """
    old, new = (
        interpret(each, is_model, config.aliases, config.resources)
        for each in (given.get("resources", {}), resources)
    )
    staying = {"gpu", "ncpus", "docker_images", *old.counted} - new.names
    if not new.names & {"gpu", *GPU_TRAITS}:
        staying |= GPU_TRAITS
    kept = {}
    for name, value in {**old.numbers, **old.words, **old.counted}.items():
        if name in staying:
            # The spelling names one of the job's variables, but an alias for a list would bring all of it.
            spelling = old.spellings.get(name, name)
            is_plain = config.aliases.get(spelling, spelling) in STANDARD_NAMES
            kept[spelling if is_plain else name] = value if isinstance(value, str) else f"{value:.15g}"
    replaced = {field for field, form in RESOURCE_FIELDS.items() if form.partition("=")[0] not in staying}
    others = {field: value for field, value in given.items() if field not in replaced}
    return others | {"resources": kept | resources}
