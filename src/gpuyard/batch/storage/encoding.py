"""The JSON in the database's columns.

Fields are stored by name, and left out where they have their defaults. So to rename one, or to change its
default, needs a migration.
"""

import json
import os
from collections.abc import Iterable, Iterator
from functools import lru_cache
from operator import attrgetter

from gpuyard.batch.admission.request import JobOptions
from gpuyard.batch.config.server import DEFAULT_QUEUE
from gpuyard.batch.state.attempt import Attempt
from gpuyard.batch.state.job import NO_RESULT, Job, JobResult, JobSpec
from gpuyard.batch.storage.engine import Row
from gpuyard.common.json_types import Json
from gpuyard.jobs.task_ranges import NO_TASKS, TaskSet
from gpuyard.jobs.types import ResourceRequest, RunSettings
from gpuyard.scheduler.cluster import Account, SchedulingClass
from gpuyard.scheduler.nodes import Grant

_TASK_SETS = ("waiting", "held", "held_by_manager", "errored", "restarted", "displaced")
_task_sets_of, _NO_TASK_SETS = attrgetter(*_TASK_SETS), (NO_TASKS,) * len(_TASK_SETS)
_NOTES = (
    "resource_ids",
    "secret",
    "may_have_run",
    "requeue_cause",
    "interruption",
    "exit",
    "warned_until",
    "has_new_limit",
    "is_suspended",
    "is_suspended_by_manager",
)
_DEFAULT_REQUEST = vars(ResourceRequest())
_DEFAULT_SPEC = {"project": "", "queue": DEFAULT_QUEUE, "priority": 0, "rerunnable": False}

to_json = json.JSONEncoder(separators=(",", ":"), check_circular=False).encode


def _without(defaults: Json, fields: Json) -> Json:
    return {name: value for name, value in fields.items() if name not in defaults or value != defaults[name]}


def encode_request(fields: Json) -> str:
    return to_json(_without(_DEFAULT_REQUEST, _with_tuples(fields)))


@lru_cache(maxsize=256)
def encode_spec(spec: JobSpec) -> tuple[str, str]:
    """The columns `request` and `spec`."""
    fields = {
        "options": spec.given_options,
        "settings": {name: value for name, value in vars(spec.settings).items() if value or name == "uid"},
        "project": spec.account.project,
        "queue": spec.account.queue,
        "priority": spec.scheduling_class.priority,
        "rerunnable": spec.scheduling_class.rerunnable,
    }
    return encode_request(vars(spec.request)), to_json(_without(_DEFAULT_SPEC, fields))


@lru_cache(maxsize=4096)
def decode_spec(owner: str, request_text: str, spec_text: str) -> JobSpec:
    request, fields = _with_tuples(json.loads(request_text)), _DEFAULT_SPEC | json.loads(spec_text)
    account = Account(owner, fields["project"], fields["queue"])
    return JobSpec(
        SchedulingClass(ResourceRequest(**request), account, fields["priority"], fields["rerunnable"]),
        JobOptions.model_validate(fields["options"]),
        RunSettings(**{"uid": os.geteuid(), **fields["settings"]}),
    )


def encode_progress(jobs: Iterable[Job]) -> Iterator[str]:
    """Jobs that are submitted or deleted together are alike, and to compare is far quicker than to encode."""
    last, text = None, ""
    for job in jobs:
        if (fields := _progress(job)) != last:
            last, text = fields, to_json(fields)
        yield text


def _progress(job: Job) -> Json:
    fields: Json = {}
    if (sets := _task_sets_of(job)) != _NO_TASK_SETS:
        fields = {name: tasks.spans for name, tasks in zip(_TASK_SETS, sets, strict=True) if tasks.spans}
    if job.outcomes:
        fields["outcomes"] = job.outcomes
    if job.errors:
        fields["errors"] = job.errors
    if job.parents:
        fields["parents"] = {
            kind: [[parent, tasks.spans] if tasks else parent for parent, tasks in parents.items()]
            for kind, parents in job.parents.items()
        }
    if job.faults:
        fields["faults"] = job.faults
    if job.retried:
        fields["retried"] = job.retried
    if job.result is not NO_RESULT:
        fields["result"] = {
            name: value
            for name, value in zip(JobResult._fields, job.result, strict=True)
            if value is not None
        }
    return fields


def decode_job(row: Row) -> Job:
    progress = json.loads(row["progress"])
    job = Job(
        row["id"], row["name"], decode_spec(row["owner"], row["request"], row["spec"]), row["submitted_at"]
    )
    for name in progress.keys() & _TASK_SETS:
        setattr(job, name, _task_set(progress[name]))
    job.outcomes = progress.get("outcomes", {})
    job.errors = {int(task): why for task, why in progress.get("errors", {}).items()}
    job.parents = {
        kind: dict((each, None) if isinstance(each, int) else (each[0], _task_set(each[1])) for each in jobs)
        for kind, jobs in progress.get("parents", {}).items()
    }
    job.faults = progress.get("faults")
    job.retried = {int(task): count for task, count in progress.get("retried", {}).items()}
    job.result = JobResult(**progress["result"]) if progress.get("result") else NO_RESULT
    if row["ended_at"] is not None:
        job.final_state, job.ended_at = row["state"], row["ended_at"]
    return job


def _task_set(spans: list[list[int]]) -> TaskSet:
    return TaskSet((start, stop) for start, stop in spans)


def encode_attempt(attempt: Attempt) -> tuple[str, str, str]:
    """The columns `gpus`, `grants` and `notes`."""
    notes = {name: value for name in _NOTES if (value := getattr(attempt, name))}
    return to_json(attempt.gpus), encode_grants(attempt.allocation.grants), to_json(notes)


@lru_cache(maxsize=4096)
def encode_grants(grants: tuple[Grant, ...]) -> str:
    return to_json([_without(Grant._field_defaults, grant._asdict()) for grant in grants])


@lru_cache(maxsize=4096)
def decode_grants(text: str) -> tuple[Grant, ...]:
    return tuple(Grant(**_with_tuples(fields)) for fields in json.loads(text))


def _with_tuples(fields: Json) -> Json:
    """Requests and grants are hashed, and JSON has turned their tuples into lists."""
    return {
        name: tuple(tuple(each) if isinstance(each, list) else each for each in value)
        if isinstance(value, list)
        else value
        for name, value in fields.items()
    }
