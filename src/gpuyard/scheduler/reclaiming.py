"""Choosing among idle tasks those that have to end, so that other jobs can have their GPUs."""

from collections.abc import Iterable, Sequence

from gpuyard.scheduler.cluster import Allocation, Cluster


def needed_by_others(
    idle: Sequence[Allocation], starts: Iterable[Allocation], cluster: Cluster
) -> list[Allocation]:
    """`starts` are what would start on `cluster`, which lacks the idle tasks. The first are spared first."""
    jobs_on: dict[tuple[str, str], set[int]] = {}
    for each in idle:
        for place in _places(each):
            jobs_on.setdefault(place, set()).add(each.task.job)
    future = cluster.capacity.draft()
    wanted = set[str]()
    for start in starts:
        displaced = {job for place in _places(start) for job in jobs_on.get(place, ())}
        # An array gains nothing if one of its tasks makes way for the next.
        if displaced - {start.task.job}:
            wanted.update(grant.node for grant in start.grants if grant.cards)
            for grant in start.grants:
                future.take(grant)
    needed = []
    for each in idle:
        grants = [grant for grant in each.grants if grant.node in wanted]
        before = [future.free[grant.node].amounts for grant in grants]
        for grant in grants:
            future.take(grant)
        after = [future.free[grant.node].amounts for grant in grants]
        if any(
            new < min(0, old)
            for pair in zip(before, after, strict=True)
            for old, new in zip(*pair, strict=True)
        ):
            needed.append(each)
            for grant in grants:
                future.give_back(grant)
    return needed


def _places(allocation: Allocation) -> list[tuple[str, str]]:
    return [(grant.node, card) for grant in allocation.grants for card in grant.cards]
