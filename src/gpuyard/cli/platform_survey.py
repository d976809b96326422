"""One look at a platform, from which a plan is made: for its pools, for `up`, or for `down`."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import cached_property, partial
from pathlib import Path

from gpuyard.cli import host_options
from gpuyard.cli.change_options import ChangeOptions
from gpuyard.cli.platform_cluster import steps_for
from gpuyard.client.connection import Connection
from gpuyard.client.http import ServerGoneError
from gpuyard.client.saved_logins import read_logins
from gpuyard.common.errors import GpuyardError, RefusedError
from gpuyard.common.json_types import Json
from gpuyard.platforms.compute_hosts import scan_compute_hosts
from gpuyard.platforms.infrastructure import ManagedCluster
from gpuyard.platforms.interface import Node, PlanRequest, PlatformPlan
from gpuyard.platforms.retries import RetryPolicy
from gpuyard.platforms.table import platform_of
from gpuyard.platforms.workloads import Queue, Workloads
from gpuyard.spec.schema import ClusterSpec


class Survey:
    def __init__(
        self,
        spec: ClusterSpec,
        options: ChangeOptions,
        snapshots: Path | None = None,
        bundle_file: Path | None = None,
        is_whole_cluster: bool = False,
    ) -> None:
        if options.hosts:
            raise RefusedError(f'--host is for platform = "hosts"; on {spec.platform}, narrow it with --pool')
        host_options.check_names("pool", options.pools or (), spec.pools)
        self.spec, self.options = spec, options
        self._again = partial(Survey, spec, options, snapshots, bundle_file, is_whole_cluster)
        given = options.kubeconfig or spec.kubernetes.kubeconfig
        request = PlanRequest(
            spec,
            RetryPolicy(options.wait, host_options.progress),
            partial(scan_compute_hosts, spec, snapshots, options.parallel),
            options.pools or (),
            Path(given) if given else None,
            is_whole_cluster=is_whole_cluster,
        )
        self.infrastructure = platform_of(spec).infrastructure(request)
        self.steps = steps_for(self.infrastructure, options, bundle_file)
        # Once `up` has run, `plan` and `apply` keep the queue in step with the pools too.
        self.has_queue = is_whole_cluster or self.steps.record.exists()

    def again(self) -> "Survey":
        return self._again()

    @cached_property
    def kubeconfig(self) -> Path | None:
        if not (self.has_queue or self.infrastructure.is_own):
            return self.infrastructure.request.kubeconfig
        self.steps.refresh_kubeconfig()
        return self.steps.kubeconfig if self.steps.kubeconfig.exists() else None

    def logins(self) -> Iterator[tuple[str, Json, bool]]:
        """Yield the logins that an `up` of this name has saved, each with whether it is this cluster's."""
        for url, login in read_logins()["logins"].items():
            if (cluster := login["cluster"]) and cluster["name"] == self.spec.name:
                yield url, login, cluster["kubeconfig"] == str(self.steps.kubeconfig.absolute())

    def own_queue(self) -> Queue | None:
        own = (Connection.from_login(url, login) for url, login, is_own in self.logins() if is_own)
        return next((each.request for each in own), None)

    @cached_property
    def workloads(self) -> Workloads:
        # Any other queue that the user's commands lead to would know nothing of this cluster's jobs.
        find = self.own_queue if self.steps.record.exists() else _find_queue
        return Workloads(self.spec.name, find, self.kubeconfig)

    def _empty(self, nodes: Sequence[Node]) -> None:
        if not self.options.force:
            self.workloads.empty(nodes, self.infrastructure.retries)

    @cached_property
    def request(self) -> PlanRequest:
        request = self.infrastructure.pool_request()
        if self.has_queue and isinstance(self.infrastructure, ManagedCluster):
            request = self.infrastructure.with_queue(request)
        return replace(
            request,
            kubeconfig=self.kubeconfig,
            sees_jobs=lambda: self.workloads.is_visible,
            empty=self._empty,
        )

    def plan(self) -> PlatformPlan:
        """Plan it all, and gather all that stands in its way, so that a person can settle it in one go."""
        obstacles: list[str] = []
        try:
            if self.infrastructure.request.is_whole_cluster:
                obstacles += self.infrastructure.missing_programs()
                obstacles += (
                    f"this machine is logged in to another cluster named {self.spec.name}, at {url}; choose "
                    "another name, or `gpuyard logout`"
                    for url, _, is_own in self.logins()
                    if not is_own
                )
            obstacles += self.infrastructure.obstacles()
            plan = self._plan_changes()
        except GpuyardError as error:
            if not obstacles:
                raise
            is_known = any(str(error) in each for each in obstacles)
            return PlatformPlan(refusals=obstacles if is_known else [*obstacles, str(error)])
        plan.refusals = [*obstacles, *(each for each in plan.refusals if not each.endswith(tuple(obstacles)))]
        return plan

    def _plan_changes(self) -> PlatformPlan:
        plan = platform_of(self.spec).plan(self.request)
        if any(change.stops for change in plan.changes):
            plan.notes.append(
                "apply waits for the jobs on each machine that it stops"
                if self.request.sees_jobs()
                else "no queue runs here, so apply can't wait for jobs; set GPUYARD_SERVER, or give a "
                "kubeconfig"
            )
        resources = self.infrastructure.resources()
        unwanted = [each for each in reversed(resources) if not each.is_wanted]
        for resource in (*(each for each in resources if each.is_wanted), *unwanted):
            with plan.catching_refusal(resource.name):
                plan.add(resource.change())
        if self.has_queue:
            with plan.catching_refusal("the queue"):
                self.steps.add_to(plan, self.request.spec)
        elif plan.changes and self.infrastructure.is_own:
            plan.notes.append("only `up`, or `apply` where `up` has run, also starts or updates the queue")
        plan.sort()
        return plan


def _find_queue() -> Queue | None:
    """Find the queue as any command does, but start none: a new one would know of no job."""
    client = Connection.from_environment()
    if client.remote or client.home.is_system:
        return client.request
    try:
        client.open(start=False).close()
    except ServerGoneError:
        return None
    return partial(client.request_once, start=False)
