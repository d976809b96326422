"""The bodies of requests."""

import os
from dataclasses import fields
from typing import Annotated, Self

from pydantic import AfterValidator, BaseModel, ConfigDict, Field, model_validator

from gpuyard.batch.store import Submission
from gpuyard.catalog.vendors import Vendor
from gpuyard.model.jobs import GpuIds, Launch, Limit, Request, StopSignal
from gpuyard.model.text import printable

_MAX_NAME_LENGTH = 200


def _fits_a_system_call(text: str) -> str:
    # Bytes that are not UTF-8 arrive as lone surrogates, as Python's os module writes them.
    if b"\0" in os.fsencode(text):
        raise ValueError("it holds a NUL character")
    return text


def _is_printable(text: str) -> str:
    if not text.isprintable():
        raise ValueError("it holds a control character")
    return text


SystemText = Annotated[str, AfterValidator(_fits_a_system_call)]
Label = Annotated[str, Field(min_length=1, max_length=_MAX_NAME_LENGTH), AfterValidator(_is_printable)]
Count = Annotated[int, Field(ge=0, lt=2**64)]


class Body(BaseModel):
    model_config = ConfigDict(extra="forbid")


class StandardInput(Body):
    """The job opens the standard input of process `pid`, if that is still this file."""

    pid: Count
    device: Count
    inode: Count
    offset: Count


class NewJob(Body):
    command: list[SystemText] = Field(min_length=1)
    cwd: SystemText
    environment: dict[SystemText, SystemText] = {}
    name: Label | None = None
    gpus: int = Field(default=0, ge=0, le=1_000_000)
    model: Label | None = None
    vendor: Vendor | None = None
    integrated: bool = False
    slots: int = Field(default=1, ge=1, le=1_000_000)
    gpu_ids: GpuIds | None = None
    umask: int = Field(default=0o022, ge=0, le=0o777)
    merge_output: bool = False
    limits: dict[Limit, Annotated[int, Field(ge=-1, lt=2**63)]] = {}
    stdin: StandardInput | None = None

    @model_validator(mode="after")
    def _can_be_started(self) -> Self:
        if not self.command[0]:
            raise ValueError("the command's first word is empty")
        if not os.path.isabs(self.cwd):
            raise ValueError("cwd must be an absolute path")
        if any(not name or "=" in name for name in self.environment):
            raise ValueError("a variable's name is empty or holds =")
        if not self.gpus and (self.model or self.vendor):
            raise ValueError("a model or vendor needs at least one GPU")
        return self

    def submission(self, owner: str, idempotency_key: str | None) -> Submission:
        return Submission(
            owner=owner,
            name=self.name or printable(os.path.basename(self.command[0]))[:_MAX_NAME_LENGTH],
            request=Request(self.gpus, self.model, self.vendor, self.integrated, self.slots),
            launch=Launch(**self.model_dump(include={each.name for each in fields(Launch)})),
            idempotency_key=idempotency_key,
        )


class Cancellation(Body):
    signal: StopSignal = "TERM"


class NewToken(Body):
    name: Label
