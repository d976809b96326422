"""Reading a TOML file of settings into its model, with every problem and its line in one message."""

from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import TypeVar

from pydantic import BaseModel, ValidationError

from gpuyard.common.errors import GpuyardError
from gpuyard.common.toml_files import read_toml
from gpuyard.spec.problems import KeyPath, Problem, key_lines, line_of
from gpuyard.spec.shape import explain

Model = TypeVar("Model", bound=BaseModel)


def load_settings(path: Path, model: type[Model], rules: Callable[[Model], Iterable[Problem]]) -> Model:
    document, text = read_toml(path)
    settings, problems = check_settings(document, model, rules)
    if settings and not problems:
        return settings
    lines = key_lines(text)
    places = (f"{path}:{line_of(each.path, lines)}" if each.path else path for each in problems)
    raise GpuyardError("; and ".join(map("{}: {}".format, places, problems)))


def check_settings(
    document: object, model: type[Model], rules: Callable[[Model], Iterable[Problem]]
) -> tuple[Model | None, list[Problem]]:
    try:
        settings = model.model_validate(document)
    except ValidationError as error:
        return None, [explain(each, model) for each in error.errors()]
    return settings, [*_booleans_as_numbers(document, settings.model_dump(), ()), *rules(settings)]


def _booleans_as_numbers(written: object, read: object, path: KeyPath) -> Iterator[Problem]:
    """Find `true` or `false` where a number belongs, which pydantic's lax mode would accept."""
    if isinstance(written, bool) and not isinstance(read, bool):
        yield Problem(path, "must be a number")
    elif isinstance(written, dict) and isinstance(read, dict):
        for key, value in written.items():
            yield from _booleans_as_numbers(value, read.get(key, value), (*path, key))
    elif isinstance(written, list) and isinstance(read, list | tuple):
        for index, pair in enumerate(zip(written, read, strict=False)):
            yield from _booleans_as_numbers(*pair, (*path, index))
