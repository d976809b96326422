"""Kinds of values that several tables of config.toml have."""

import re
from typing import Annotated

from pydantic import AfterValidator, BeforeValidator, Field, ValidationInfo

from gpuyard.common.errors import GpuyardError
from gpuyard.common.host_names import expand_ranges
from gpuyard.common.units import parse_time


def _is_one_name(name: str) -> str:
    if "," in name:
        raise ValueError('give each name its own quotes, as in ["a", "b"]')
    return name


def with_ranges(host: str) -> list[str]:
    """Expand `gpu[01-16]`, which as a pattern would stand for one character. `gpu[12]` stays a pattern."""
    return expand_ranges(host) if re.search(r"\[[0-9]+[-,]", host) else [host]


def _host_list(hosts: tuple[str, ...]) -> tuple[str, ...]:
    try:
        return tuple(_is_one_name(host) for each in hosts for host in with_ranges(each))
    except GpuyardError as error:
        raise ValueError(str(error)) from error


def _seconds(value: object, info: ValidationInfo) -> int | None:
    try:
        return parse_time(str(value), info.field_name or "time")
    except GpuyardError as error:
        raise ValueError(str(error)) from error


Duration = Annotated[Annotated[int, Field(ge=1)] | None, BeforeValidator(_seconds)]
Names = tuple[Annotated[str, AfterValidator(_is_one_name)], ...]
Hosts = Annotated[tuple[str, ...], AfterValidator(_host_list)]
