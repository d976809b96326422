"""Chooses the runner, for this machine or for a cluster, and opens the queue on it."""

import os
from collections.abc import AsyncIterator, Callable, Coroutine, Sequence
from contextlib import asynccontextmanager
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

from gpuyard.batch.config.server import Config
from gpuyard.batch.config.users import with_accounts
from gpuyard.batch.dispatcher import Dispatcher
from gpuyard.batch.folders import JobFolders
from gpuyard.batch.stats.service import StatsService
from gpuyard.batch.storage.jobs import Store
from gpuyard.common.errors import GpuyardError
from gpuyard.common.json_types import Json
from gpuyard.jobs.home import Home
from gpuyard.server.user_resolver import Reviewer

Watcher = Callable[[], Coroutine[Any, Any, None]]
if TYPE_CHECKING:
    from gpuyard.runners.kubernetes.lease import Term


@dataclass(frozen=True)
class RunnerOptions:
    snapshot: str | None = None
    slots: int | None = None
    cluster: Json = field(default_factory=dict)
    """The cluster's `kubeconfig` (None inside it), `image` and `namespace`. It is empty for this machine."""
    is_on_demand: bool = False


class OpenQueue(NamedTuple):
    dispatcher: Dispatcher
    watchers: Sequence[Watcher] = ()
    """Loops that follow the cluster and the jobs' load. The server stops if one of them fails."""
    reviewer: Reviewer | None = None


@asynccontextmanager
async def open_queue(
    home: Home, store: Store, config: Config, options: RunnerOptions, term: "Term | None" = None
) -> AsyncIterator[OpenQueue]:
    config = with_accounts(config, store.accounts.all())
    server_id, last = store.server()
    # A client starts a server whenever there is none, and the cluster's jobs must not then run here.
    cluster = (
        last if options.is_on_demand else options.cluster and {**options.cluster, "slots": options.slots}
    )
    if cluster:
        from gpuyard.kube.api import Api
        from gpuyard.kube.reviews import Reviews
        from gpuyard.runners.kubernetes.leader_label import POD_VARIABLE, keep_leader_label
        from gpuyard.runners.kubernetes.nodes.source import ClusterNodes
        from gpuyard.runners.kubernetes.nodes.turns import publish_turns
        from gpuyard.runners.kubernetes.pods.placeholders import AutoscalerPlaceholders
        from gpuyard.runners.kubernetes.runner import PodRunner
        from gpuyard.runners.kubernetes.sampling import ClusterSamples

        api = Api(Path(cluster["kubeconfig"]) if cluster["kubeconfig"] else None)
        cluster = {**cluster, "namespace": cluster["namespace"] or api.namespace}
        nodes = ClusterNodes(api, config, server_id, cluster)
        # A cluster that has worked before is waited for. With a new one, a failure is more likely a mistake.
        is_known = all(last.get(key) == cluster[key] for key in ("kubeconfig", "namespace"))
        runner = PodRunner(home, nodes, store.history.has_attempt, is_known, store.files, term)
        dispatcher = Dispatcher(store, config, runner)
        placeholders = AutoscalerPlaceholders(dispatcher, nodes.pools, runner.manager)
        stats = partial(StatsService(dispatcher).run, ClusterSamples(nodes))
        watchers: list[Watcher] = [
            runner.follow_cluster,
            stats,
            placeholders.follow,
            JobFolders(dispatcher, home).sweep,
            partial(publish_turns, api, nodes.repairs, server_id),
        ]
        if term and POD_VARIABLE in os.environ:
            watchers.append(partial(keep_leader_label, api))
        queue = OpenQueue(dispatcher, watchers, Reviews(api).subject_of if home.is_shared else None)
    else:
        from gpuyard.runners.local.runner import LocalRunner

        local = LocalRunner(home, config, options.snapshot, options.slots)
        dispatcher = Dispatcher(store, config, local)
        queue = OpenQueue(dispatcher, [partial(StatsService(dispatcher).run, local.samples)])
    async with queue.dispatcher.runner.open(queue.dispatcher):
        if last.get("namespace") != cluster.get("namespace"):
            _check_nothing_is_left(queue.dispatcher, last, moves_to_cluster=bool(cluster))
        if cluster != last:
            with store.transaction():
                store.save_cluster(cluster)
        queue.dispatcher.recover()
        yield queue


def _check_nothing_is_left(dispatcher: Dispatcher, last: Json, moves_to_cluster: bool) -> None:
    """Refuse to change runners while jobs remain: they would be taken for lost, or run in the wrong place."""
    if dispatcher.state.attempts() if moves_to_cluster else dispatcher.state.jobs:
        where = f"in the namespace {last['namespace']} of a cluster" if last else "on this machine"
        raise GpuyardError(
            f"this server still has jobs {where}; start it as before, and let them end or cancel them"
        )
