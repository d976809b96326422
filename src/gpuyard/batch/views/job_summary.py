"""What a job's state, request and end come to, in the words that the commands and the dashboard show."""

from functools import lru_cache
from typing import Literal

from gpuyard.batch.state.attempt import Attempt
from gpuyard.batch.state.job import NEVER_RAN, Job
from gpuyard.common.text import counted
from gpuyard.jobs.types import WHOLE, ResourceRequest, State

Status = State | Literal["held", "error", "suspended", "cancelling"]
"""A `State`, with the cases of pending and running that `qstat` tells apart."""


def attempt_status(attempt: Attempt) -> Status:
    if attempt.is_cancelled:
        return "cancelling"
    return "suspended" if attempt.is_suspended else "running" if attempt.may_have_run else "pending"


def job_status(job: Job) -> Status:
    if job.final_state:
        return job.final_state
    statuses = {attempt_status(each) for each in job.running.values()}
    status: Status
    for status in ("running", "suspended", "pending"):
        if status in statuses:
            return status
    if statuses and not job.waiting:
        return "cancelling"
    if job.errored:
        return "error"
    return "held" if job.held and not job.waiting - job.held else "pending"


def ran_s(job: Job) -> float | None:
    """How long an ended job's last attempt ran, or an array's tasks from first to last. None if none did."""
    result = job.result
    if job.ended_at is None or result.started_at is None:
        return None
    if result.cause in NEVER_RAN and not job.spec.is_array:
        return None
    return job.ended_at - result.started_at if result.ran_s is None else result.ran_s or None


@lru_cache(maxsize=4096)
def gpus_asked(request: ResourceRequest) -> str:
    kind = request.mig or request.model or request.vendor
    if not request.gpus:
        return "no GPU"
    if request.gpu_share < WHOLE:
        each = f"{request.gpu_share / WHOLE:g} x {kind or 'GPU'}"
    else:
        each = f"{request.gpus} x {kind}" if kind else counted(request.gpus, "GPU")
    if request.gpus_per_slot and (request.max_slots or request.slots) > 1:
        return f"{each} per slot"
    if request.slots_per_host and not request.max_slots:
        hosts = request.slots // request.slots_per_host
        return f"{each} on each of {hosts} hosts" if hosts > 1 else each
    return f"{each} per host" if request.multi_host else each


def hardware_note(job: Job) -> str | None:
    if not job.faults:
        return None
    runs, reason = job.faults["runs"], job.faults["reason"]
    if runs == 1 and job.ended_at and job.result.cause == "hardware":
        return "the time that it lost is not charged"
    lost = "a run to a" if runs == 1 else f"{runs} runs, the last to a"
    return f"it lost {lost} {reason}; that time is not charged"


def outcome(job: Job, reason: str | None) -> str | None:
    """How the job ended. `reason` is as much of its reason as the caller may see."""
    if not job.final_state:
        return None
    result, text = job.result, "it was cancelled" if job.state == "cancelled" else f"it {job.state}"
    if job.state == "failed" and job.spec.is_array:
        failed = counted(job.outcomes["failed"], "task")
        text = f"{failed} failed, the first being task {result.failed_task}"
    if job.state == "failed" and not reason and result.exit_status is not None:
        text += f" with exit status {result.exit_status}"
    if result.started_at is None:
        text += " before it ran"
    return f"{text}: {reason}" if reason else text
