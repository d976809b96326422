"""Advance reservations, as the API shows them."""

import time

from gpuyard.common.json_types import Json
from gpuyard.scheduler.cluster import Cluster
from gpuyard.scheduler.windows import Window


def list_windows(cluster: Cluster) -> list[Json]:
    return [describe_window(each, cluster) for each in cluster.current_windows(time.time())]


def describe_window(window: Window, cluster: Cluster) -> Json:
    overrunning = {
        each.task.job
        for node in window.nodes
        for each in cluster.allocations_on(node)
        if each.end > window.start and not window.admits(*each.scheduling_class.account[:2])
    }
    return {
        "id": window.id,
        "nodes": sorted(window.nodes),
        "start": window.start,
        "end": window.end,
        "users": sorted(window.users),
        "projects": sorted(window.projects),
        "reason": window.reason or None,
        "made_by": window.manager,
        "overrunning_jobs": sorted(overrunning),
    }
