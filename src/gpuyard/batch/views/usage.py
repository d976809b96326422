"""`UsageQueries`: what projects and users have used in a period, and what is left of their quotas."""

import time
from collections import defaultdict
from typing import NamedTuple

from gpuyard.batch.caller import Caller
from gpuyard.batch.dispatcher import Dispatcher
from gpuyard.batch.stats.totals import NAMESPACE_PREFIX, GpuTotals
from gpuyard.batch.views.usage_rows import UsageRow
from gpuyard.common.errors import RefusedError
from gpuyard.common.json_types import Json
from gpuyard.jobs.types import WHOLE
from gpuyard.scheduler.cluster import Account
from gpuyard.scheduler.policy import DAY_S, HOUR_S
from gpuyard.scheduler.quotas import Limit, QuotaUsage
from gpuyard.scheduler.shares import FairShare

_NO_END = 2**41


class Period(NamedTuple):
    days: float
    since: float
    until: float | None
    """None means up to now."""

    @classmethod
    def of(cls, days: float, since: float | None = None, until: float | None = None) -> "Period":
        end = time.time() if until is None else until
        if since is None:
            return cls(days, end - days * DAY_S, until)
        if since >= end:
            raise RefusedError("the period ends before it begins; give an earlier start or a later end")
        return cls((end - since) / DAY_S, since, until)


class _Quotas(QuotaUsage):
    def limits(self, account: Account) -> list[Limit]:
        return list(self._limits(account))


class UsageQueries:
    def __init__(self, dispatcher: Dispatcher) -> None:
        self._dispatcher = dispatcher

    def report(self, period: Period, caller: Caller) -> Json:
        return {**period._asdict(), "usage": self.rows(period), "quotas": self._quotas(caller)}

    def rows(self, period: Period) -> list[UsageRow]:
        """Each attempt, running or ended, counts with its part inside the period."""
        state, policy, now = self._dispatcher.state, self._dispatcher.policy, time.time()
        until, recorder = _NO_END if period.until is None else period.until, self._dispatcher.stats
        totals, readings = self._totals(period.since, until, now), recorder.totals(period.since, until)
        gpus_now = defaultdict(float, {("", user): gpus for user, gpus in recorder.held_outside.items()})
        for account, load in state.cluster.loads.items():
            gpus_now[account.project, account.user] += load.gpu_shares / WHOLE
        fair_share = FairShare(state.cluster, policy, state.ledger, now, ahead_s=0)
        project_shares = {project: policy.project_shares.get(project, 1) for project, _ in totals}
        user_shares: defaultdict[str, float] = defaultdict(float)
        for key in totals:
            user_shares[key[0]] += policy.user_shares.get(key, 1)
        rows: list[UsageRow] = []
        for key in sorted({*totals, *(key for key in readings if key[1].startswith(NAMESPACE_PREFIX))}):
            (project, user), read = key, readings.get(key, GpuTotals(now, now))
            tasks, gpu_s, slot_s = totals.get(key, (0, read.held_s, 0))
            # Samples reach a little beyond the ends of a period, or of what a pod was seen to hold.
            scale = min(1, max(0.0, gpu_s) / read.measured_s) if read.measured_s else 0
            # Pods outside the queue have no part in fair share.
            entitled = used = 0.0
            if key in totals:
                entitled = project_shares[project] / sum(project_shares.values())
                entitled *= policy.user_shares.get(key, 1) / user_shares[project]
                used = fair_share.users[key] / (sum(fair_share.projects.values()) or 1)
            rows.append(
                {
                    "project": project or None,
                    "user": user,
                    "tasks": tasks,
                    "gpu_hours": max(0.0, gpu_s) / HOUR_S,
                    "slot_hours": max(0.0, slot_s) / HOUR_S,
                    "gpus_now": gpus_now[key],
                    "entitled": entitled,
                    "used": used,
                    "used_gpu_hours": read.busy_s * scale / HOUR_S if scale else None,
                    "measured_gpu_hours": read.measured_s * scale / HOUR_S,
                    "energy_wh": None if read.energy_j is None else read.energy_j / HOUR_S,
                }
            )
        return rows

    def _totals(self, since: float, until: float, now: float) -> dict[tuple[str, str], list[float]]:
        """The tasks, GPU-seconds and slot-seconds of each project and user."""
        totals: defaultdict[tuple[str, str], list[float]] = defaultdict(lambda: [0, 0.0, 0.0])

        def count(account: Account, tasks: int, gpu_s: float, slot_s: float) -> None:
            total = totals[account.project, account.user]
            total[:] = total[0] + tasks, total[1] + gpu_s, total[2] + slot_s

        for each in self._dispatcher.store.usage.between(since, until):
            count(each.account, each.tasks, each.gpu_s, each.slot_s)
        for running in self._dispatcher.state.cluster.by_end:
            if (seconds := min(now, until) - max(running.start, since)) >= 0:
                count(running.scheduling_class.account, 0, running.gpus * seconds, running.slots * seconds)
        return totals

    def _quotas(self, caller: Caller) -> list[Json]:
        """The limits of the caller and of all who use the queue, as the scheduler counts them."""
        state, config = self._dispatcher.state, self._dispatcher.config
        usage = _Quotas(self._dispatcher.policy.quotas, state.cluster.loads, state.ledger, time.time())
        own = (
            Account(caller.name, project, queue)
            for project in ("", *(caller.user.projects or config.projects))
            for queue in config.all_queues
        )
        accounts = sorted({*own, *state.cluster.loads, *state.ledger.gpu_s_by_day})
        limits = {id(limit): limit for account in accounts for limit in usage.limits(account)}
        return [
            {
                "holder": limit.holder,
                "title": _title(limit),
                "resource": limit.name,
                "days": limit.quota.days if limit.is_budget else None,
                "limit": limit.most,
                "used": limit.used,
                "left": max(0, limit.most - limit.used),
            }
            for limit in sorted(limits.values(), key=lambda limit: limit.holder)
        ]


def _title(limit: Limit) -> str:
    quota = limit.quota
    titles = {"gpus": "GPUs", "slots": "CPU slots", "jobs": "running jobs"}
    title = f"GPU-hours in {quota.days} days" if limit.is_budget else titles[limit.name]
    for kind, patterns in (("project", quota.projects), ("queue", quota.queues)):
        if patterns != ("*",):
            title += f", in {kind} {' or '.join(patterns)}"
    return title
