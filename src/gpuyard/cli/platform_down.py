"""`gpuyard down` on a platform."""

from contextlib import suppress
from dataclasses import replace
from functools import partial

from gpuyard.cli import host_options
from gpuyard.cli.platform_changes import interruptible, present_plan, report_outcomes
from gpuyard.cli.platform_survey import Survey
from gpuyard.client.login_changes import forget_login
from gpuyard.common.errors import GpuyardError
from gpuyard.common.text import counted, listed
from gpuyard.platforms.apply import Applier, apply_lock
from gpuyard.platforms.errors import NameTakenError
from gpuyard.platforms.interface import Change, Node, PlanRequest, PlatformPlan
from gpuyard.platforms.virtual_machines import VirtualMachines
from gpuyard.platforms.workloads import Workloads

_FORCE = "add --force to go on without that, which ends any running job"


def take_down_platform(survey: Survey) -> None:
    spec, options = survey.spec, survey.options
    with apply_lock(spec):
        teardown = _Teardown(survey)
        plan = teardown.plan()
        present_plan(spec, plan, (), options, "settle what is refused")
        if plan.changes and not options.yes:
            host_options.confirm(f"Delete all of that from {spec.platform}? It can't be undone.")
        with interruptible("down"):
            applier = Applier(
                teardown.request, plan, teardown.workloads, max(options.at_once, 16), options.force
            )
            outcomes = applier.apply(["prune"])
        if all(each.state == "done" for each in outcomes):
            _forget_logins(survey)
            survey.steps.record.delete()
    report_outcomes(spec, plan, outcomes, options, [])


class _Teardown:
    def __init__(self, survey: Survey) -> None:
        self._survey, self._infrastructure, self._force = survey, survey.infrastructure, survey.options.force
        self._result = PlatformPlan(is_teardown=True, is_partial=True)
        self._queue_removal: Change | None = None
        self._is_all_going, self._is_from_elsewhere = self._infrastructure.is_own, False
        if isinstance(vms := self._infrastructure, VirtualMachines):
            # VMs that only `apply` has made are no cluster of gpuyard's.
            self._is_all_going = vms.has_machines
            self._is_from_elsewhere = vms.has_machines and not vms.folder.exists()

    @property
    def workloads(self) -> Workloads:
        """What the machines are drained through, once the queue is gone."""
        if self._is_all_going:
            # No pod could be evicted within its budget when all nodes go.
            return Workloads(self._survey.spec.name, lambda: None, None)
        if self._queue_removal:
            return Workloads(self._survey.spec.name, lambda: None, self._survey.kubeconfig)
        return self._survey.workloads

    @property
    def request(self) -> PlanRequest:
        request, workloads = self._infrastructure.request, self.workloads
        return replace(
            request,
            spec=request.spec.model_copy(update={"pools": {}}),
            kubeconfig=None if self._is_all_going else self._survey.kubeconfig,
            sees_jobs=lambda: workloads.is_visible,
        )

    def plan(self) -> PlatformPlan:
        result, infrastructure = self._result, self._infrastructure
        result.refusals += infrastructure.removal_obstacles()
        try:
            self._queue_removal = self._survey.steps.removal() if self._survey.kubeconfig else None
            if not self._force and (self._queue_removal or self._is_all_going):
                result.add(self._wait_for_jobs())
        except GpuyardError as error:
            if not self._force:
                result.refusals.append(f"the cluster can't be asked about its jobs: {error}; {_FORCE}")
            else:
                result.notes.append(f"the queue is not removed first, so its disks may stay behind: {error}")
        if self._queue_removal:
            result.add(replace(self._queue_removal, start=self._remove_queue, stage="cluster"))
        elif self._is_all_going and self._survey.steps.record.exists():
            result.add(
                Change(
                    self._survey.spec.name,
                    "Forget the cluster on this machine",
                    self._forget,
                    stage="cluster",
                )
            )
        result.changes += infrastructure.removals(self.request)
        for resource in reversed(infrastructure.resources()):
            with suppress(NameTakenError):
                result.add(resource.deletion(live) if (live := resource.find()) else None)
        if imported := self._survey.spec.imported:
            result.notes.append(f"what was imported stays: {listed(imported)}")
        result.sort()
        return result

    def _wait_for_jobs(self) -> Change | None:
        workloads, name = self._survey.workloads, self._survey.spec.name
        nodes = workloads.cluster_nodes()
        if isinstance(vms := self._infrastructure, VirtualMachines) and not nodes:
            nodes = [*map(Node, vms.key_tags)]
        workloads.refresh()
        if not any(map(workloads.knows, nodes)):
            if self._is_from_elsewhere and nodes:
                raise GpuyardError("`up` ran on another machine, so run `down` there, or log in to its queue")
            return None
        # On a cluster that stays, other people's pods go on running.
        only_queue = not self._is_all_going
        running = [each for node in nodes if (each := workloads.jobs_on(node, only_queue))]
        more = [f"and on {counted(len(running) - 5, 'more node')}"] * (len(running) > 5)
        details = [*(f"running now: {each}" for each in running[:5]), *more]
        wait = partial(workloads.empty, nodes, self._infrastructure.retries, only_queue)
        return Change(
            name, "Start no more jobs, and wait for those that run", wait, details=details, stage="cluster"
        )

    def _remove_queue(self) -> None:
        assert self._queue_removal
        assert self._queue_removal.start
        try:
            self._queue_removal.start()
        except GpuyardError as error:
            if not self._force:
                raise
            host_options.progress(f"note: the queue was not removed, so its disks may stay behind: {error}")
        self._forget()

    def _forget(self) -> None:
        """From here on the cluster may not answer, and a `down` that resumes must not ask it."""
        _forget_logins(self._survey)
        if self._is_all_going:
            self._survey.steps.forget_cluster()


def _forget_logins(survey: Survey) -> None:
    for url, _, is_own in list(survey.logins()):
        if is_own:
            forget_login(url)
