"""Building the body of a submission from sbatch's options and a script."""

from __future__ import annotations

import os
import resource

from gpuyard.client.context import (
    caller_environment,
    caller_folder,
    caller_limits,
    caller_origin,
    caller_umask,
)
from gpuyard.common import lazy_re as re
from gpuyard.common.json_types import Json
from gpuyard.common.text import is_number
from gpuyard.dialects.slurm.directives import directives, has_directives, header_of
from gpuyard.dialects.slurm.export import exported, exports_all, given_names, outside_any_job
from gpuyard.dialects.slurm.getopt import UsageError
from gpuyard.dialects.slurm.options import Options
from gpuyard.dialects.slurm.submission import option_fields

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Sequence

__all__ = ["batch_job", "has_directives", "job_fields", "script_options", "submission"]

_LOGIN_TIMEOUT_S = 120
_MAX_EXPORT_BYTES = 4 << 20
# srun takes its defaults from these variables.
_PASSED_ON = {
    "export": "SLURM_EXPORT_ENV",
    "distribution": "SLURM_DISTRIBUTION",
    "gpu-bind": "SLURM_GPU_BIND",
}
_KEPT_FOR_STEPS = ("SLURM_DISTRIBUTION", "SLURM_GPU_BIND", "SLURM_OPEN_MODE")


def submission(
    script: str, path: str | None, arguments: list[str], words: Sequence[str] = ()
) -> tuple[Json, list[str]]:
    """The body that sbatch would send with these words as its options, and any warnings."""
    options = script_options(script)
    options.read(words)
    return batch_job(options, script, path, arguments), list(dict.fromkeys(options.warnings))


def script_options(script: str) -> Options:
    options = Options()
    options.read_script(script)
    options.read_variables(os.environ, "SBATCH_")
    return options


def job_fields(options: Options) -> Json:
    """All of a submission but its command and its files. It may add to `options.warnings`."""
    values = options.values
    return {
        **option_fields(options),
        "cwd": os.path.normpath(os.path.join(caller_folder(), os.path.expanduser(values.get("chdir", ".")))),
        "environment": _environment(values),
        "given_variables": given_names(values.get("export", "")),
        "umask": caller_umask(),
        "limits": _limits(values.get("propagate", True)),
        "origin": caller_origin(),
    }


def batch_job(options: Options, script: str, path: str | None, arguments: list[str]) -> Json:
    values = options.values
    _check_other_directives(options, script)
    paths = {name: _file(options, name) for name in ("input", "output", "error")}
    fields = job_fields(options)
    environment = fields["environment"]
    # An environment is erased when its job ends, and `gpuyard rerun` could not get these from its caller.
    kept = {name: environment.pop(name) for name in _KEPT_FOR_STEPS if name in environment}
    return {
        "name": os.path.basename(path) if path else "wrap" if "wrap" in values else "sbatch",
        **fields,
        "context": kept,
        "slurm": {**fields["slurm"], "is_batch": True},
        "rerun": values.get("requeue", True),
        "script": script,
        "script_file": os.path.abspath(path) if path else None,
        "command": arguments,
        "stdin_path": paths["input"] or None,
        "stdout_path": paths["output"],
        "stderr_path": paths["error"],
        "merge_output": not paths["error"],
        "append_output": values.get("open-mode") == "append",
    }


def _file(options: Options, name: str) -> str:
    pattern: str = options.values.get(name, "")
    if "$" in pattern and re.search(r"\$[\w{(]", pattern):
        options.warnings.append(
            f"--{name}={pattern} is taken as it is written; use %j, %x or %u for variables"
        )
    return os.devnull if pattern.lower() == "none" else pattern


def _check_other_directives(options: Options, script: str) -> None:
    """Slurm would read a header's #PBS and #BSUB lines, so to pass over them in silence would drop them."""
    header = header_of(script)
    if not any(prefix in header for prefix in ("#PBS", "#BSUB", "#$")):
        return
    has_own = any(directives(script))
    found = re.search(r"(?m)^(#PBS|#BSUB)\s+-", header)
    if found and "ignore-pbs" not in options.values:
        complaint = f"{found[1]} lines are not read; write them as #SBATCH lines, or add --ignore-pbs"
        if not has_own:
            raise UsageError(complaint, 1)
        options.warnings.append(complaint)
    if not has_own and re.search(r"(?m)^#\$\s*-", header):
        options.warnings.append("the script's #$ lines have no effect with sbatch; qsub reads them")


def _environment(values: Json) -> dict[str, str]:
    own = outside_any_job(caller_environment())
    spec = values.get("export") or ("NIL" if "export-file" in values else "ALL")
    # As in Slurm, a job that is not given the caller's variables gets those of a fresh login.
    needs_login = "get-user-env" in values or not (exports_all(spec) or spec.upper() == "NIL")
    environment = (_login_environment(own) if needs_login else {}) | exported(spec, own)
    if "export-file" in values:
        environment |= _read_export_file(values["export-file"])
    environment |= {variable: values[name] for name, variable in _PASSED_ON.items() if values.get(name)}
    if spec.upper() == "ALL":
        environment.pop("SLURM_EXPORT_ENV", None)
    if "open-mode" in values:
        environment["SLURM_OPEN_MODE"] = values["open-mode"][0]
    return environment


def _login_environment(own: dict[str, str]) -> dict[str, str]:
    import subprocess  # It is slow to import, and few jobs need it.

    start: dict[str, str] = {name: own[name] for name in ("HOME", "USER", "LOGNAME", "SHELL") if name in own}
    # The C shells take no other option beside -l, so the dash in its name asks for a login.
    shell, command = start.get("SHELL", "/bin/sh"), r"printf '\0'; exec /usr/bin/env -0"
    try:
        answer = subprocess.run(
            [f"-{os.path.basename(shell)}", "-c", command],
            executable=shell,
            env={"PATH": "/usr/local/bin:/usr/bin:/bin", **start},
            stdin=subprocess.DEVNULL,
            capture_output=True,
            timeout=_LOGIN_TIMEOUT_S,
            check=True,
        )
    except (OSError, subprocess.SubprocessError) as error:
        remedy = "check your profile, or use --export=ALL or --export=NIL"
        raise UsageError(f"a login with {shell} failed, so its variables are unknown; {remedy}", 1) from error
    # What a profile prints comes before the first NUL.
    return _variables_in(answer.stdout.partition(b"\0")[2])


def _read_export_file(name: str) -> dict[str, str]:
    try:
        with open(int(name) if is_number(name, 8) else name, "rb", closefd=True) as file:
            data = file.read(_MAX_EXPORT_BYTES + 1)
    except OSError as error:
        raise UsageError(f"can't read --export-file={name}: {error.strerror}", 1) from error
    if len(data) > _MAX_EXPORT_BYTES:
        raise UsageError(f"{name} is larger than the limit of {_MAX_EXPORT_BYTES >> 20} MiB; export less", 1)
    return _variables_in(data)


def _variables_in(data: bytes) -> dict[str, str]:
    entries = (entry.partition("=") for entry in os.fsdecode(data).split("\0"))
    return {name: value for name, has_value, value in entries if name and has_value}


def _limits(asked: str | bool) -> dict[str, int]:
    limits = caller_limits()
    names = {"ALL"} if isinstance(asked, bool) else set(asked.upper().split(","))
    for name in names - {"ALL", "NONE", *limits}:
        kind = getattr(resource, f"RLIMIT_{name}", None)
        if kind is None or resource.getrlimit(kind)[0] != resource.RLIM_INFINITY:
            raise UsageError(f"--propagate takes ALL, NONE, {', '.join(limits)}; use ulimit in the script", 1)
    return {name: value for name, value in limits.items() if names & {"ALL", name}}
