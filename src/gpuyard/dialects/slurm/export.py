"""Which of the submitter's variables a job gets, by --export."""

from __future__ import annotations

from gpuyard.common import lazy_re as re

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Mapping

# Quotes keep a comma in a value, and stay there.
_ENTRY = r"""(?:"[^"]*"|'[^']*'|[^,])+"""
# A job that is submitted from another must not take that one's layout for its own.
_OF_A_JOB = (
    r"SLURMD_\w+|SLURM_(?:(?:JOB|ARRAY|STEP|NTASKS|CPUS|GPUS?|MEM|TASKS?|TRES|SUBMIT|SRUN|PTY|LAUNCH|CPU_BIND)"
    r"(?:_\w+)?|JOBID|STEPID|NNODES|NODELIST|NPROCS|PROCID|LOCALID|NODEID|GTIDS|RESTART_COUNT|DISTRIBUTION"
    r"|OVERCOMMIT|OPEN_MODE|EXPORT_ENV)"
)


def _entries(spec: str) -> list[str]:
    return re.findall(_ENTRY, spec) if {*spec} & {*"\"'"} else [each for each in spec.split(",") if each]


def exported(spec: str, environment: Mapping[str, str]) -> dict[str, str]:
    """Apply `ALL`, `NONE`, `NIL` or a list such as `ALL,A=1,B`. SLURM_ variables always pass."""
    entries = _entries(spec)
    takes_all = exports_all(spec)
    result = {name: value for name, value in environment.items() if takes_all or name.startswith("SLURM_")}
    for name, has_value, value in (entry.partition("=") for entry in entries):
        if has_value and name:
            result[name] = value
        elif name in environment and name.upper() not in ("ALL", "NONE", "NIL"):
            result[name] = environment[name]
    return result


def given_names(spec: str) -> list[str]:
    """The variables to which the list itself gives values."""
    return [
        name for name, has_value, _ in (each.partition("=") for each in _entries(spec)) if name and has_value
    ]


def exports_all(spec: str) -> bool:
    return "ALL" in (entry.upper() for entry in _entries(spec))


def outside_any_job(environment: Mapping[str, str]) -> dict[str, str]:
    """Remove the variables that describe the job in which the caller runs."""
    return {
        name: value
        for name, value in environment.items()
        if not (name.startswith("SLURM") and re.fullmatch(_OF_A_JOB, name))
    }
