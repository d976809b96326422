"""Slurm's job states, and the one that each way of ending comes to."""

from gpuyard.dialects.slurm.getopt import UsageError

CODES = {
    "PENDING": "PD",
    "CONFIGURING": "CF",
    "RUNNING": "R",
    "SUSPENDED": "S",
    "COMPLETING": "CG",
    "COMPLETED": "CD",
    "CANCELLED": "CA",
    "FAILED": "F",
    "TIMEOUT": "TO",
    "OUT_OF_MEMORY": "OOM",
    "NODE_FAIL": "NF",
    "PREEMPTED": "PR",
    "REQUEUED": "RQ",
}
ACTIVE = frozenset({"PENDING", "CONFIGURING", "RUNNING", "SUSPENDED", "COMPLETING"})
# No job is ever in one of these here, but a command may ask for it.
_OTHERS = {
    "BOOT_FAIL": "BF",
    "DEADLINE": "DL",
    "REQUEUE_FED": "RF",
    "REQUEUE_HOLD": "RH",
    "RESIZING": "RS",
    "RESV_DEL_HOLD": "RD",
    "REVOKED": "RV",
    "SIGNALING": "SI",
    "SPECIAL_EXIT": "SE",
    "STAGE_OUT": "SO",
    "STOPPED": "ST",
}
_BY_CAUSE: dict[str | None, tuple[str, str]] = {
    "runtime": ("TIMEOUT", "TimeLimit"),
    "memory": ("OUT_OF_MEMORY", "OutOfMemory"),
    "lost": ("NODE_FAIL", "NodeDown"),
    "hardware": ("NODE_FAIL", "NodeDown"),
    "preempted": ("PREEMPTED", "None"),
    "rerun": ("REQUEUED", "None"),
    **dict.fromkeys(("folder", "files", "unstarted"), ("FAILED", "JobLaunchFailure")),
}


def ended_state(state: str, cause: str | None, signal: int | None = None) -> tuple[str, str]:
    """Slurm's state and reason for a run that has ended."""
    if state == "cancelled":
        return "CANCELLED", "DependencyNeverSatisfied" if cause == "dependency" else "None"
    if state == "succeeded":
        return "COMPLETED", "None"
    return _BY_CAUSE.get(cause, ("FAILED", "JobLaunchFailure" if signal else "NonZeroExitCode"))


def parse_states(text: str) -> set[str]:
    """Read a list of states or their codes, or `all`."""
    known = CODES | _OTHERS
    names = {spelling: name for name, code in known.items() for spelling in (name, code)}
    words = [word.strip() for word in text.split(",") if word.strip()]
    if "all" in map(str.lower, words):
        return set(known)
    if wrong := [word for word in words if word.upper() not in names]:
        raise UsageError(f"Invalid job state specified: {wrong[0]}; give any of {','.join(CODES)}", 1)
    return {names[word.upper()] for word in words}
