"""The bodies of requests."""

import os
from collections.abc import Iterable
from copy import copy
from dataclasses import fields
from typing import TYPE_CHECKING, Annotated, Any, Literal, Self, get_args

from fastapi.exceptions import RequestValidationError
from pydantic import (
    AfterValidator,
    BaseModel,
    ConfigDict,
    Field,
    create_model,
    field_validator,
    model_validator,
)
from typing_extensions import TypedDict

from gpuyard.batch.action_plan import HoldKind
from gpuyard.batch.admission.request import JobOptions, Label, Labels, SignalName, Value
from gpuyard.batch.service import Submission
from gpuyard.common.errors import RefusedError
from gpuyard.common.json_types import Json
from gpuyard.common.text import nearest, printable
from gpuyard.jobs.folders import KEY_PATTERN
from gpuyard.jobs.names import MAX_NAME_LENGTH, program_name
from gpuyard.jobs.scripts import MAX_SCRIPT_BYTES, clean_script
from gpuyard.jobs.types import Action, Delivery, GpuIds, LaunchSpec, Limit, SignalTarget, StopSignal

MAX_BULK = 100_000
LAUNCH_FIELDS = frozenset(each.name for each in fields(LaunchSpec))
_OPTION_FIELDS = frozenset(JobOptions.model_fields)
# The names that commands, `subprocess` and other batch systems have for fields.
_MEANT_FIELDS = {
    spelling: field
    for field, spellings in {
        "runtime_s": "time timeout walltime time_limit h_rt",
        "memory_mib": "memory mem",
        "gpu_memory_mib": "gpu_memory gpu_mem",
        "gpus": "gpu num_gpus",
        "model": "gpu_type gpu_model",
        "compute_capability": "capability",
        "slots": "cpus cores ncpus num_cpus",
        "tasks": "array",
        "queues": "queue partition",
        "environment": "env",
        "command": "args cmd arguments",
        "cwd": "workdir dir folder",
        "stdout_path": "output stdout",
        "stderr_path": "error stderr",
        "excluded_hosts": "exclude",
        "grace_s": "grace",
        "warning": "signal",
        "after": "hold_jid dependency depends_on",
    }.items()
    for spelling in spellings.split()
}


def _check_names(given: object, place: str = "") -> None:
    if isinstance(given, dict) and (unknown := given.keys() - _JOB_FIELDS):
        name = min(unknown)
        meant = _MEANT_FIELDS.get(name) or nearest(name, _JOB_FIELDS, cutoff=0.6)
        remedy = f"did you mean {meant}?" if meant else "/v1/openapi.json lists the fields"
        raise ValueError(f"{place}{printable(name[:MAX_NAME_LENGTH])}: a job has no such field; {remedy}")


def _fits_a_system_call(text: str) -> str:
    # Bytes that are not UTF-8 arrive as lone surrogates, as Python's os module writes them.
    if b"\0" in os.fsencode(text):
        raise ValueError("it holds a NUL character")
    return text


def _is_an_environment(variables: dict[str, str]) -> dict[str, str]:
    names = "".join(variables)
    if "" in variables or "=" in names:
        raise ValueError("a variable's name is empty or holds =")
    _fits_a_system_call(names + "".join(variables.values()))
    return variables


def _is_a_script(text: str) -> str:
    return clean_script(os.fsencode(text), ValueError)


SystemText = Annotated[str, AfterValidator(_fits_a_system_call)]
Environment = Annotated[dict[str, str], AfterValidator(_is_an_environment)]
Count = Annotated[int, Field(ge=0, lt=2**64)]


class Body(BaseModel):
    model_config = ConfigDict(extra="forbid", allow_inf_nan=False)


class StandardInput(TypedDict):
    """The job opens descriptor `fd` of process `pid`, if that is still this file."""

    pid: Count
    fd: Annotated[Count, Field(default=0)]
    device: Count
    inode: Count
    offset: Count


class NewJob(JobOptions):
    name: Label | None = None
    command: list[SystemText] = Field(default_factory=list, description="With a script, its arguments.")
    script: Annotated[str, AfterValidator(_is_a_script)] | None = Field(
        default=None, description=f"Its text, up to {MAX_SCRIPT_BYTES >> 20} MiB. Its #$ lines are not read."
    )
    script_file: SystemText | None = None
    shell: SystemText | None = Field(default=None, description="Runs the script, whatever its #! line says.")
    use_shell: bool = Field(default=False, description="Join the command's words, and give them to a shell.")
    cwd: SystemText | None = Field(default=None, description="By default the owner's home.")
    environment: Environment = Field(default_factory=dict)
    extra_environment: Environment = Field(default_factory=dict, description="Added to `environment`.")
    given_variables: list[SystemText] = Field(
        default_factory=list, description="Names that a rerun must have, like those of `extra_environment`."
    )
    gpu_ids: GpuIds | None = None
    umask: int = Field(default=0o022, ge=0, le=0o777)
    merge_output: bool = False
    limits: dict[Limit, Annotated[int, Field(ge=-1, lt=2**63)]] = Field(default_factory=dict)
    stdin: StandardInput | None = None
    stdin_stream: bool = Field(
        default=False, description="The input follows, through the job's `stdin` route."
    )
    terminal: bool = Field(default=False, description="`stdin` is a terminal, and becomes the job's own.")
    stdin_path: SystemText | None = None
    stdout_path: SystemText | None = Field(
        default=None, description="As `qsub -o`. Else the server keeps it."
    )
    stderr_path: SystemText | None = None
    append_output: bool = Field(default=True, description="Otherwise each attempt empties the output files.")
    volumes: list[SystemText] = Field(
        default_factory=list, description="HOST:CONTAINER[:OPTIONS], with an image."
    )
    folder_key: str | None = Field(
        default=None,
        pattern=f"^({KEY_PATTERN})?$",
        description="The archive of `cwd`, where a cluster does not share it. Empty if the image has `cwd`.",
    )
    origin: Environment = Field(
        default_factory=dict, description="The SGE_O_ variables, without that prefix."
    )
    context: Environment = Field(default_factory=dict)

    @model_validator(mode="before")
    @classmethod
    def _has_known_fields(cls, job: object) -> object:
        _check_names(job)
        return job

    def submission(self, key: str | None) -> Submission:
        return _submission(self.model_dump(exclude_unset=True), key, {}, ("body",))


_JOB_FIELDS = frozenset(NewJob.model_fields)

if TYPE_CHECKING:
    JobFields = Json
else:
    # The fields of NewJob that were given, and no defaults: 100,000 whole models would take seconds.
    JobFields = TypedDict(
        "JobFields",
        {name: each.rebuild_annotation() for name, each in NewJob.model_fields.items()},
        total=False,
    )


class NewJobs(Body):
    defaults: JobFields = Field(
        default_factory=dict, description="Fields for each job that does not give its own."
    )
    jobs: list[JobFields] = Field(min_length=1, fail_fast=True)

    @model_validator(mode="before")
    @classmethod
    def _has_known_fields(cls, body: object) -> object:
        if isinstance(body, dict):
            _check_names(body.get("defaults"), "defaults.")
            for at, job in enumerate(body["jobs"] if isinstance(body.get("jobs"), list) else ()):
                _check_names(job, f"jobs.{at}.")
        return body

    @field_validator("jobs", mode="before")
    @classmethod
    def _is_within_limit(cls, jobs: object) -> object:
        if isinstance(jobs, list) and len(jobs) > MAX_BULK:
            raise ValueError(f"one request may hold up to {MAX_BULK} jobs; send several")
        return jobs

    def submissions(self, key: str | None) -> list[Submission]:
        shared: dict[str, JobOptions] = {}
        return [
            _submission(self.defaults | job, key and f"{key}\n{at}", shared, ("body", "jobs", at))
            for at, job in enumerate(self.jobs)
        ]


def _submission(
    fields: Json, key: str | None, shared: dict[str, JobOptions], location: tuple[object, ...]
) -> Submission:
    """Check valid fields against each other. Jobs with equal options get the same object from `shared`."""
    launch = {name: value for name, value in fields.items() if name in LAUNCH_FIELDS}
    if extra := fields.get("extra_environment"):
        launch["environment"] = launch.get("environment", {}) | extra
        launch["given_variables"] = [*launch.get("given_variables", ()), *extra]
    given = {name: value for name, value in fields.items() if name in _OPTION_FIELDS}
    try:
        options = shared.get(text := repr(given)) or shared.setdefault(text, JobOptions.among(given))
        program = _program(launch)
        if fields.get("stdin_stream") and any(map(fields.get, ("tasks", "stdin", "stdin_path", "terminal"))):
            raise RefusedError("stdin_stream is for a single job without other input")
        if launch.get("cwd") is not None and options.kind == "plain" and not launch["cwd"].startswith("/"):
            raise RefusedError("cwd must be an absolute path")
    except RefusedError as error:
        raise RequestValidationError([{"loc": location, "msg": str(error)}]) from error
    name = fields.get("name") or printable(program)[:MAX_NAME_LENGTH]
    return Submission(name, options, launch, key)


def _program(launch: Json) -> str:
    if launch.get("script") is not None:
        return os.path.basename(launch.get("script_file") or "") or "script"
    if not (launch.get("command") and launch["command"][0]):
        raise RefusedError("the command is empty; give a command or a script")
    return program_name(launch["command"], launch.get("use_shell", False))


def _as_submitted(names: Iterable[str]) -> Any:
    """These fields of a submission, with their bounds."""
    return {name: (NewJob.model_fields[name].annotation, copy(NewJob.model_fields[name])) for name in names}


_FIXED_OPTIONS = ("kind", "tasks", "only_tasks", "hold", "now", "image", "every_host")
_CHANGEABLE_OPTIONS = [name for name in JobOptions.model_fields if name not in _FIXED_OPTIONS]
_CHANGEABLE_LAUNCH = ("cwd", "shell", "merge_output", "stdin_path", "stdout_path", "stderr_path", "context")

if TYPE_CHECKING:

    class Changes(Body):
        name: str | None

    class OptionChanges(Body): ...
else:
    Changes = create_model(
        "Changes",
        __base__=Body,
        __doc__="Each field that is given replaces the job's own.",
        **_as_submitted(["name", *_CHANGEABLE_OPTIONS, *_CHANGEABLE_LAUNCH]),
    )
    OptionChanges = create_model("OptionChanges", __base__=Body, **_as_submitted(_CHANGEABLE_OPTIONS))


class Rerun(Body):
    failed: bool = Field(default=False, description="Only the tasks that have failed.")
    environment: Environment = Field(default_factory=dict, description="Values for the job's variables.")
    extra_environment: Environment = Field(default_factory=dict, description="Added to `environment`.")
    folder_key: str | None = Field(default=None, pattern=f"^{KEY_PATTERN}$", description="A newer copy's.")
    changes: OptionChanges = Field(default_factory=OptionChanges, description="Options to replace.")


class Cancellation(Body):
    signal: StopSignal = "TERM"


class JobAction(Body):
    action: Action
    signal: SignalName = Field(default="TERM", description="What `signal` sends, or `cancel` sends first.")
    target: SignalTarget = Field(default="job", description="Which processes `signal` reaches.")
    jobs: list[Label] = Field(
        default_factory=list, description="Ids, `ID.TASKS`, or names and patterns of one's own jobs."
    )
    users: Labels = Field(default_factory=list, description="All jobs of these users.")
    hold: HoldKind | None = Field(
        default=None, description="The kind to set or release. By default a manager's, on another user's job."
    )

    @model_validator(mode="after")
    def _fields_go_with_action(self) -> Self:
        if self.action != "signal" and (self.target != "job" or self.signal not in get_args(StopSignal)):
            raise ValueError(
                "only the action signal takes a target, and signals other than INT, TERM and KILL"
            )
        if self.hold and self.action not in ("hold", "release"):
            raise ValueError("hold goes only with the actions hold and release")
        return self

    @property
    def stop_signal(self) -> StopSignal:
        return next((each for each in get_args(StopSignal) if each == self.signal), "TERM")

    @property
    def delivery(self) -> Delivery:
        return Delivery(self.signal, self.target)


class NodeAction(Body):
    action: Literal["drain", "resume"]
    nodes: list[Label] = Field(
        min_length=1, max_length=10_000, description="Names, patterns, ranges or @groups."
    )
    reason: Value = ""

    @model_validator(mode="after")
    def _has_reason(self) -> Self:
        if self.action == "drain" and not self.reason.strip():
            raise ValueError("a drain needs a reason, which users see while their jobs wait")
        return self


class QueueAction(Body):
    queues: Labels = Field(description="Each is a queue, a node, or queue@node.")
    disabled: bool


class NewToken(Body):
    name: Label
