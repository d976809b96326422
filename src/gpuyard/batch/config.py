"""The server's config.toml."""

import tomllib
from pathlib import Path
from typing import Literal

from pydantic import BaseModel, ConfigDict, Field, ValidationError

from gpuyard.model.errors import GpuyardError
from gpuyard.model.files import read_text
from gpuyard.model.jobs import GpuIds


class Config(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False)

    version: Literal[1] = 1
    slots: int | None = Field(default=None, ge=1)
    gpu_ids: GpuIds = "uuid"
    kill_grace_s: float = Field(default=5, ge=0, le=86400)
    idle_exit_s: float = Field(default=600, gt=0)
    keep_output_days: float = Field(default=7, gt=0)


def load_config(path: Path) -> Config:
    try:
        return Config.model_validate(tomllib.loads(read_text(path))) if path.exists() else Config()
    except tomllib.TOMLDecodeError as error:
        raise GpuyardError(f"{path} is not valid TOML: {error}") from error
    except ValidationError as error:
        known = f"unknown key; the keys are {', '.join(Config.model_fields)}"
        problems = (
            f"{problem['loc'][0]}: {known if problem['type'] == 'extra_forbidden' else problem['msg']}"
            for problem in error.errors()
        )
        raise GpuyardError(f"{path}: {'; '.join(problems)}") from error
