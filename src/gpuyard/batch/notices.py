"""The notices that jobs ask for with `-m` and `--mail-type`: when one is due, and what it says."""

import json
import time
from typing import Literal, NamedTuple

from gpuyard.batch.admission.request import is_address
from gpuyard.batch.state.job import Job
from gpuyard.batch.views.job_summary import gpus_asked, outcome, ran_s
from gpuyard.batch.views.privacy import public_reason
from gpuyard.common.json_types import Json
from gpuyard.common.text import printable
from gpuyard.common.units import format_duration
from gpuyard.jobs.types import Notice


class Message(NamedTuple):
    job: int
    variables: dict[str, str]
    text: str


class Notices:
    """An array gets each kind of notice once, however many of its tasks give cause for it."""

    def __init__(self) -> None:
        self._given: dict[int, set[Notice]] = {}

    def message_for(self, job: Job, event: Json) -> Message | None:
        """`event` is an entry of the feed."""
        kinds, what = _describe(job, event)
        if event["type"] == "ended":
            self._given.pop(job.id, None)
        if set(kinds).isdisjoint(job.spec.options.notices):
            return None
        if job.spec.is_array and event["type"] != "ended":
            if kinds[0] in (given := self._given.setdefault(job.id, set())):
                return None
            given.add(kinds[0])
        return message_about(job, kinds[0], what)


def _describe(job: Job, event: Json) -> tuple[tuple[Notice, ...], str]:
    """The kinds of notice that cover the event, the most specific first, and the event in words."""
    match event:
        case {"type": "started"} if event["is_first"] or not job.spec.is_array:
            return ("start",), "it has started"
        case {"type": "suspend"}:
            return ("suspend",), "it is suspended"
        case {"type": "task_ended", "state": "pending" | "error" as state}:
            it = f"task {event['task']}" if job.spec.is_array else "it"
            reason = public_reason(event["reason"], event["cause"])
            why = f": {reason}" if reason else ""
            if state == "error":
                return ("fail",), f"{it} is in the error state{why}"
            return ("requeue",), f"{it} is queued again{why}"
        case {"type": "ended"}:
            what = outcome(job, public_reason(job.result.reason, job.result.cause)) or ""
            if job.state == "succeeded":
                return ("end",), what
            return ("limit", "fail", "end") if job.result.cause == "runtime" else ("fail", "end"), what
    return (), ""


def message_about(job: Job, kind: Notice | Literal["idle"], what: str) -> Message:
    seconds, tasks = ran_s(job), ", ".join(f"{count} {state}" for state, count in job.outcomes.items())
    facts = {
        "Owner": job.owner,
        "Asked": gpus_asked(job.spec.request),
        "Tasks": job.spec.is_array and tasks,
        "Hosts": not job.spec.is_array and ", ".join(job.result.hosts or ()),
        "Submitted": time.ctime(job.submitted_at),
        "Run time": seconds is not None and format_duration(seconds),
    }
    subject = printable(f"Job {job.id} ({job.name}): {what}")
    text = f"{subject}\n\n" + "".join(f"{name}: {value}\n" for name, value in facts.items() if value)
    variables = {
        "JOB_ID": str(job.id),
        "JOB_NAME": job.name,
        "JOB_OWNER": job.owner,
        "JOB_STATE": job.state,
        "NOTICE": kind,
        "TO": ",".join(filter(is_address, job.spec.options.notice_to)) or job.owner,
        "SUBJECT": subject,
        # Chat services read `<...>` as a link or a mention.
        "JSON": json.dumps({"text": text.replace("&", "&amp;").replace("<", "&lt;").replace(">", "&gt;")}),
    }
    return Message(job.id, {f"GPUYARD_{name}": value for name, value in variables.items()}, text)
