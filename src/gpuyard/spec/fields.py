"""The kinds of value and table that the spec is made of."""

import os
from decimal import Decimal
from pathlib import Path
from typing import Annotated

from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict, Field, ValidationInfo


def _number_as_text(value: object) -> object:
    # `cuda = 12.10` is read as a Decimal, which keeps the last digit.
    return str(value) if isinstance(value, Decimal) or type(value) is int else value


def _as_list(value: object) -> object:
    return [value] if isinstance(value, str) else value


def _beside_the_spec(path: str, info: ValidationInfo) -> str:
    return str(Path((info.context or {}).get("folder", ""), os.path.expanduser(path)))


NAME_PATTERN = r"^[A-Za-z0-9][A-Za-z0-9_.-]{0,62}$"
VERSION_PATTERN = r"^[0-9]{1,4}(\.[0-9]{1,4}){0,3}$"
KERNEL_PATTERN = r"^[0-9]{1,3}\.[0-9]{1,3}\.[0-9]{1,4}[-+][-+.\w]{0,60}\w$"
URL_PATTERN = r"^(https?|file)://[!#-&(-\[\]-~]+$"
SHA256_PATTERN = r"^(sha256:)?[0-9a-fA-F]{64}$"
HOST_PATH_PATTERN = r"^/[^\x00-\x1f]+$"
PATH_PATTERN = r"^[^\x00-\x1f]+$"
USER_PATTERN = r"^[A-Za-z0-9_][A-Za-z0-9_.@-]{0,63}$"
# It can be an argument of a platform's command, so it must not look like a flag.
LINE_PATTERN = r"^[^\x00-\x20-][^\x00-\x1f]{0,254}$"

Name = Annotated[str, Field(pattern=NAME_PATTERN)]
_VersionText = Annotated[str, Field(pattern=VERSION_PATTERN)]
Version = Annotated[
    _VersionText, BeforeValidator(_number_as_text, json_schema_input_type=_VersionText | float)
]
Url = Annotated[str, Field(pattern=URL_PATTERN, max_length=2000)]
Sha256 = Annotated[
    str, Field(pattern=SHA256_PATTERN), AfterValidator(lambda text: text.lower().removeprefix("sha256:"))
]
HostPath = Annotated[str, Field(pattern=HOST_PATH_PATTERN, max_length=1024)]
OwnPath = Annotated[str, Field(pattern=PATH_PATTERN, max_length=1024), AfterValidator(_beside_the_spec)]
Texts = Annotated[list[str], BeforeValidator(_as_list, json_schema_input_type=str | list[str])]
Count = Annotated[int, Field(ge=0, le=100_000)]
Size = Annotated[int, Field(ge=1, le=100_000)]
Line = Annotated[str, Field(pattern=LINE_PATTERN)]
LineOrNumber = Annotated[Line, BeforeValidator(_number_as_text, json_schema_input_type=Line | float)]


class Table(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, strict=True, use_attribute_docstrings=True)
