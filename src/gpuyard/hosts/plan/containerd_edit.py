"""Editing containerd's config as little as possible, to add CDI and NVIDIA's runtime."""

import tomllib
from collections.abc import Iterator
from typing import Any

import tomlkit
from tomlkit.exceptions import TOMLKitError

from gpuyard.common.errors import RefusedError
from gpuyard.hosts.survey.containerd import (
    CRI_TABLES,
    ConfigFile,
    Containerd,
    Settings,
    merged,
    parse_config,
    table_at,
)

NVIDIA_RUNTIME = "/usr/bin/nvidia-container-runtime"

_RUNC_SHIM = "io.containerd.runc.v2"
_CDI_FOLDERS = ("/var/run/cdi", "/run/cdi")


def missing_settings(containerd: Containerd, for_nvidia: bool, nvidia_default: bool) -> Settings:
    """Return the settings that the CRI table lacks. The default runtime changes only on request."""
    missing: Settings = {}
    if containerd.knows_cdi and not containerd.uses_cdi:
        missing["enable_cdi"] = True
    folders = containerd.cri.get("cdi_spec_dirs")
    if isinstance(folders, list) and not set(_CDI_FOLDERS) & {str(each).rstrip("/") for each in folders}:
        missing["cdi_spec_dirs"] = [*folders, _CDI_FOLDERS[0]]
    runtimes = {}
    if for_nvidia and not containerd.runtime("nvidia"):
        runtimes["nvidia"] = _nvidia_runtime(
            containerd.runtime(containerd.default_runtime) or containerd.runtime("runc")
        )
        # Before 2.0, a config that names any runtime loses the built-in runc.
        if not table_at(containerd.cri, "containerd", "runtimes") and containerd.effective_file.version < 3:
            runtimes["runc"] = {"runtime_type": _RUNC_SHIM}
    if runtimes:
        missing["containerd"] = {"runtimes": runtimes}
    if for_nvidia and nvidia_default and containerd.default_runtime != "nvidia":
        missing = merged({"containerd": {"default_runtime_name": "nvidia"}}, missing)
    return missing


def _nvidia_runtime(runc: Settings) -> Settings:
    """Define NVIDIA's runtime with runc's options, since another cgroup driver would start no pod."""
    runtime = {"runtime_type": _RUNC_SHIM, "options": {"BinaryName": NVIDIA_RUNTIME}}
    if runc.get("runtime_type", _RUNC_SHIM) != _RUNC_SHIM:
        return runtime
    carried = {
        key: runc[key] for key in ("base_runtime_spec", "cgroup_writable", "snapshotter") if runc.get(key)
    }
    options = {key: value for key, value in table_at(runc, "options").items() if value}
    return merged(runtime | carried, {"options": options | {"BinaryName": NVIDIA_RUNTIME}})


def edited(file: ConfigFile, settings: Settings, table: str | None = None) -> str:
    """Return the file's text with `settings` added to a plugin's table, by default CRI's. All else stays."""
    addition = {"plugins": {table or CRI_TABLES[file.version]: settings}}
    text, expected = file.text or "", merged(file.data, addition)
    if not file.data:
        text = _with_final_newline(text, "\n") + f"version = {file.version}\n"
        expected["version"] = file.version
    # Every other byte is written back as it was, and so is a byte order mark.
    mark = "\ufeff" if text.startswith("\ufeff") else ""
    newline = "\r\n" if "\r\n" in text else "\n"
    try:
        text = _with_tables(text.removeprefix("\ufeff"), addition, newline)
        is_exact = parse_config(file.path, text).data == expected
    except (TOMLKitError, ValueError, TypeError, RefusedError):
        is_exact = False
    if not is_exact:
        raise RefusedError(
            f"{file.path} is laid out in a way that can't be edited safely; "
            "rewrite it with one [header] for each table"
        )
    return mark + text


def rendered(file: ConfigFile, settings: Settings) -> str:
    """Return `settings` as TOML tables that can be appended to a template."""
    tables = _tables({"plugins": {CRI_TABLES[file.version]: settings}}, ())
    return "".join(_table_text(path, values) for path, values in tables)


def _with_final_newline(text: str, newline: str) -> str:
    return text if not text or text.endswith("\n") else text + newline


def _with_tables(text: str, addition: Settings, newline: str) -> str:
    for path, values in _tables(addition, ()):
        appended = _with_final_newline(text, newline) + _table_text(path, values).replace("\n", newline)
        try:
            tomllib.loads(appended)
            text = appended
        except tomllib.TOMLDecodeError:
            # The table is there already, or lies within an inline one.
            text = _set_in_place(text, path, values)
    return text


def _set_in_place(text: str, path: tuple[str, ...], values: Settings) -> str:
    document = tomlkit.parse(text)
    table: Any = document
    for key in path:
        if key not in table:
            table[key] = tomlkit.inline_table()
        table = table[key]
    for key, value in values.items():
        table[key] = value
    return tomlkit.dumps(document)


def _tables(settings: Settings, path: tuple[str, ...]) -> Iterator[tuple[tuple[str, ...], Settings]]:
    if values := {key: value for key, value in settings.items() if not isinstance(value, dict)}:
        yield path, values
    for key, value in settings.items():
        if isinstance(value, dict):
            yield from _tables(value, (*path, key))


def _table_text(path: tuple[str, ...], values: Settings) -> str:
    return f"\n[{'.'.join(tomlkit.key(key).as_string() for key in path)}]\n{tomlkit.dumps(values)}"
