"""`UsageQueries`: what projects and users have used in a period, and what is left of their quotas."""

import time
from collections import defaultdict
from typing import NamedTuple

from gpuyard.batch.caller import Caller
from gpuyard.batch.dispatcher import Dispatcher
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
        totals = self._totals(period.since, _NO_END if period.until is None else period.until, now)
        gpus_now: defaultdict[tuple[str, str], float] = defaultdict(float)
        for account, load in state.cluster.loads.items():
            gpus_now[account.project, account.user] += load.gpu_shares / WHOLE
        fair_share = FairShare(state.cluster, policy, state.ledger, now, ahead_s=0)
        project_shares = {project: policy.project_shares.get(project, 1) for project, _ in totals}
        user_shares: defaultdict[str, float] = defaultdict(float)
        for key in totals:
            user_shares[key[0]] += policy.user_shares.get(key, 1)
        return [
            {
                "project": project or None,
                "user": user,
                "tasks": tasks,
                "gpu_hours": max(0.0, gpu_s) / HOUR_S,
                "slot_hours": max(0.0, slot_s) / HOUR_S,
                "gpus_now": gpus_now[project, user],
                "entitled": (project_shares[project] / sum(project_shares.values()))
                * (policy.user_shares.get((project, user), 1) / user_shares[project]),
                "used": fair_share.users[project, user] / (sum(fair_share.projects.values()) or 1),
            }
            for (project, user), (tasks, gpu_s, slot_s) in sorted(totals.items())
        ]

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
