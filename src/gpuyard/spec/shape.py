"""Rewording pydantic's validation errors as problems that suggest the nearest valid value."""

import re
from collections.abc import Iterator
from typing import Any, get_args, get_origin

from pydantic import BaseModel
from pydantic_core import ErrorDetails

from gpuyard.common.text import listed, nearest
from gpuyard.spec import fields
from gpuyard.spec.problems import KeyPath, Problem

MISSING = "is missing"

_PATTERNS = {
    fields.NAME_PATTERN: "must be up to 63 letters, digits, dots, dashes and underscores",
    fields.VERSION_PATTERN: 'must be a version, such as "12.9"',
    fields.URL_PATTERN: "must be an http, https or file URL, with spaces and quotes percent-encoded",
    fields.SHA256_PATTERN: "must be the 64 hexadecimal digits that sha256sum prints",
    fields.HOST_PATH_PATTERN: "must be an absolute path",
    fields.KERNEL_PATTERN: "must be a whole release as `uname -r` prints it, such as 6.8.0-90-generic",
    fields.PATH_PATTERN: "must be a path",
    fields.USER_PATTERN: "must be a user name",
    fields.LINE_PATTERN: "must be one line of up to 255 characters, with no dash or space at its start",
}
_TYPES = {
    "int_type": "must be a whole number",
    **dict.fromkeys(("int_parsing", "int_from_float"), "must be a whole number, without a unit"),
    **dict.fromkeys(("float_type", "finite_number"), "must be a number"),
    "float_parsing": "must be a number, without a unit, and with a point before any decimals",
    **dict.fromkeys(("bool_type", "bool_parsing"), "must be true or false"),
    "string_type": "must be text, in quotes",
    **dict.fromkeys(("list_type", "tuple_type"), "must be a list, in [brackets]"),
    "dict_type": "must be a table",
    "model_type": "must be a table",
    "missing": MISSING,
}


def explain(error: ErrorDetails, root: type[BaseModel]) -> Problem:
    """Turn one validation error into a problem. `root` is the model of the whole file."""
    path: KeyPath = tuple(part for part in error["loc"] if part != "[key]")
    kind, value, context = error["type"], error["input"], error.get("ctx", {})
    if kind == "extra_forbidden":
        return _unknown_key(path, root, value)
    if kind == "literal_error":
        choices = re.findall(r"'([^']+)'", context["expected"])
        close = nearest(str(value), choices, cutoff=0.3)
        return Problem(path, f"must be {listed(choices, 'or')}", close and f'"{close}"')
    if path == ("version",) and kind == "less_than_equal":
        return Problem(path, f"this gpuyard reads version 1, not {value}; upgrade gpuyard")
    if limit := {"greater_than_equal": "ge", "less_than_equal": "le"}.get(kind):
        bound = "least" if limit == "ge" else "most"
        return Problem(path, f"must be at {bound} {context[limit]}", str(context[limit]))
    if kind == "greater_than":
        return Problem(path, f"must be more than {context['gt']:g}")
    if kind in ("list_type", "tuple_type") and isinstance(value, dict) and len(path) == 1:
        return Problem(path, "is a list of tables", f"[[{path[0]}]]")
    if kind in ("float_type", "string_type", "tuple_type") and isinstance(value, dict) and value and path[1:]:
        return Problem(path, f"{_TYPES[kind]}; a name with a dot needs quotes")
    if kind == "string_pattern_mismatch" and context["pattern"] in _PATTERNS:
        return Problem(path, _PATTERNS[context["pattern"]], _nearest_text(context["pattern"], value))
    if kind == "string_pattern_mismatch" and error["loc"][-1] == "[key]":
        return Problem(path, "a name takes letters, digits, dots, dashes and underscores")
    if kind == "string_pattern_mismatch" and context["pattern"].startswith("^/"):
        return Problem(path, _PATTERNS[fields.HOST_PATH_PATTERN])
    return Problem(
        path, _TYPES.get(kind, error["msg"].removeprefix("Value error, ")), _with_right_type(kind, value)
    )


def _nearest_text(pattern: str, value: str) -> str | None:
    if pattern == fields.NAME_PATTERN:
        close = "-".join(re.findall(r"[A-Za-z0-9]+", value))[:63]
    else:
        found = re.search(r"[0-9][0-9.]*[0-9]", value) if pattern == fields.VERSION_PATTERN else None
        close = found[0] if found else ""
    return f'"{close}"' if re.fullmatch(pattern, close) else None


def _with_right_type(kind: str, value: object) -> str | None:
    text = str(value).strip().lower()
    if kind == "int_type" and (number := re.fullmatch(r"r?([0-9]{1,9})(\.[0-9.]*)?", text)):
        return number[1]
    if kind == "bool_type":
        spellings = {"true": ("true", "yes", "on", "1"), "false": ("false", "no", "off", "0")}
        return next((word for word in spellings if text in spellings[word]), None)
    if kind == "string_type" and re.fullmatch(r"[0-9.]{1,20}", text):
        return f'"{text}"'
    is_word = isinstance(value, str) and re.fullmatch(r"@?[-\w.*]{1,40}", value)
    return f'["{value}"]' if kind in ("list_type", "tuple_type") and is_word else None


def _unknown_key(path: KeyPath, root: type[BaseModel], value: object) -> Problem:
    key, table = str(path[-1]), root
    parts = (part for part in path[:-1] if isinstance(part, str))
    name = None
    for part in parts:
        annotation = table.model_fields[part].annotation
        table = _table_of(annotation) or table
        name = next(parts, None) if _is_by_name(annotation) else None
    if close := nearest(key, table.model_fields, cutoff=0.7):
        return Problem(path, "unknown key", close)
    if homes := [home for home, each in _all_keys(root, "") if each == key]:
        return Problem(path, f"unknown key here; it belongs in {listed(homes, 'or')}")
    if name and isinstance(value, dict):
        return Problem(path, f'unknown key; a name with a dot needs quotes, as in "{name}.{key}"')
    return Problem(
        path, f"unknown key; the keys are {listed(table.model_fields)}", nearest(key, table.model_fields)
    )


def _table_of(annotation: Any) -> type[BaseModel] | None:
    options = (annotation, *get_args(annotation))
    return next((each for each in options if isinstance(each, type) and issubclass(each, BaseModel)), None)


def _is_by_name(annotation: Any) -> bool:
    return get_origin(annotation) is dict


def _all_keys(table: type[BaseModel], name: str) -> Iterator[tuple[str, str]]:
    for key, field in table.model_fields.items():
        yield f"[{name}]" if name else "the top of the file", key
        if inner := _table_of(field.annotation):
            suffix = ".NAME" if _is_by_name(field.annotation) else ""
            yield from _all_keys(inner, f"{name}.{key}{suffix}".lstrip("."))
