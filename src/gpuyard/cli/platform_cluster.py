"""The steps of `up` and `down` that follow a platform's pools: forming a cluster of VMs, and the queue."""

import sys
from abc import ABC, abstractmethod
from contextlib import redirect_stdout
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING

import typer

from gpuyard.cli.change_options import ChangeOptions
from gpuyard.cli.host_options import progress
from gpuyard.common.errors import GpuyardError
from gpuyard.common.json_types import Json
from gpuyard.platforms.cluster_record import ClusterRecord
from gpuyard.platforms.infrastructure import Infrastructure, ManagedCluster
from gpuyard.platforms.interface import Change, PlatformPlan
from gpuyard.platforms.pools import required
from gpuyard.platforms.virtual_machines import VirtualMachines
from gpuyard.spec.schema import ClusterSpec, Pool

if TYPE_CHECKING:
    from gpuyard.bundle.contents import Bundle
    from gpuyard.deploy.managed import ManagedQueue

_QUEUE_KEYS = {"name", "platform", "pools"}


class ClusterSteps(ABC):
    def __init__(
        self, infrastructure: Infrastructure, options: ChangeOptions, bundle_file: Path | None
    ) -> None:
        self._options, self._given_bundle, self._spec = options, bundle_file, infrastructure.spec
        self._given_kubeconfig, self.record = (
            infrastructure.request.kubeconfig,
            ClusterRecord(infrastructure.folder),
        )
        self.closing_lines: list[str] = []

    @cached_property
    def _bundle_file(self) -> Path | None:
        """`apply` and `down` go on using the bundle that `up` was given, for as long as it is there."""
        if given := self._given_bundle or self._spec.kubernetes.bundle:
            return Path(given).absolute()
        earlier = self.record.read()
        path = earlier and earlier.kubernetes.bundle
        return Path(path) if path and Path(path).exists() else None

    def _write_record(self, document: Json) -> None:
        bundle = {"bundle": str(self._bundle_file)} if self._bundle_file else {}
        self.record.write(document | {"kubernetes": document.get("kubernetes", {}) | bundle})

    @cached_property
    def _bundle(self) -> "Bundle":
        from gpuyard.bundle.choose import choose_bundle

        return choose_bundle(self._spec, self._bundle_file)

    @property
    def kubeconfig(self) -> Path:
        """Where the cluster's kubeconfig is, or will be."""
        return self._given_kubeconfig or self.record.kubeconfig

    def _earlier_pools(self) -> dict[str, Pool]:
        return earlier.pools if (earlier := self.record.read()) else {}

    def refresh_kubeconfig(self) -> None:
        """Fetch the kubeconfig, if the platform has one to give."""
        return

    def fetch(self) -> None:
        """Download what the steps need, so that a failure at that leaves no machines to pay for."""
        self._bundle.helm()

    @abstractmethod
    def add_to(self, plan: PlatformPlan, spec: ClusterSpec) -> None:
        """Add the steps to a plan for the pools of `spec`."""

    def finish(self) -> None:
        """Make the changes that have a plan and a question of their own."""
        return

    def forget_cluster(self) -> None:
        self.record.forget_cluster()

    @abstractmethod
    def removal(self) -> Change | None:
        """Plan to remove the queue, with what it has made the platform create."""


class ManagedSteps(ClusterSteps):
    def __init__(self, cluster: ManagedCluster, options: ChangeOptions, bundle_file: Path | None) -> None:
        super().__init__(cluster, options, bundle_file)
        self._cluster = cluster

    def refresh_kubeconfig(self) -> None:
        if self._given_kubeconfig:
            return
        if text := self._cluster.kubeconfig():
            self.record.write_kubeconfig(text)
        else:
            self.record.kubeconfig.unlink(missing_ok=True)

    def _queue(self, spec: ClusterSpec, leaving: dict[str, Pool]) -> "ManagedQueue":
        from gpuyard.deploy.managed import ManagedQueue

        return ManagedQueue(self._cluster, spec, self._bundle, self.kubeconfig, leaving)

    def fetch(self) -> None:
        super().fetch()
        self._queue(self._spec, {}).archive()

    def add_to(self, plan: PlatformPlan, spec: ClusterSpec) -> None:
        pruning = [each for each in plan.changes if each.needs == "prune" and each.stops]
        # Until a pool is gone, the queue must go on tolerating its taints.
        leaving = self._earlier_pools() if pruning or self._options.pools else {}

        def install(leaving: dict[str, Pool]) -> None:
            self.refresh_kubeconfig()
            pools = spec.model_copy(update={"pools": leaving | spec.pools})
            self._write_record(pools.model_dump(include=_QUEUE_KEYS, exclude_unset=True))
            lines = self._queue(spec, leaving).install(progress).lines
            self.closing_lines = [f"The cluster's kubeconfig is {self.kubeconfig}.", *lines]

        if self.kubeconfig.exists() and any(each.stage == "infrastructure" for each in plan.changes):
            # The cluster may be out of reach until then, as when the firewall is to admit this machine.
            steps = ["what it needs is known once the changes above are made"]
        else:
            steps = self._queue(spec, leaving).plan()
        if steps or not self.record.exists() or self._earlier_pools().keys() != (leaving | spec.pools).keys():
            title = "Update the queue" if self.record.exists() else "Start the queue, and connect you to it"
            plan.add(Change(spec.name, title, lambda: install(leaving), details=steps, stage="cluster"))
        if pruning:
            plan.after_removals = lambda is_all_done: install({} if is_all_done else leaving)

    def removal(self) -> Change | None:
        queue = self._queue(self._spec, {})
        steps = queue.plan_removal()
        return (
            Change(self._spec.name, "Remove the queue", lambda: queue.remove(progress), details=steps)
            if steps
            else None
        )


class VirtualMachineSteps(ClusterSteps):
    def __init__(self, vms: VirtualMachines, options: ChangeOptions, bundle_file: Path | None) -> None:
        super().__init__(vms, options, bundle_file)
        self._vms, self._has_run = vms, False

    def fetch(self) -> None:
        self._bundle.fetch(["x86_64"], progress)

    def add_to(self, plan: PlatformPlan, spec: ClusterSpec) -> None:
        is_new = not self.kubeconfig.exists()
        if is_new or any(each.start and not each.stops for each in plan.changes):
            title = "Form a Kubernetes cluster of the VMs, start the queue, and connect you to it"
            title = title if is_new else "Bring the cluster and the queue in line with the VMs"
            details = ["each new VM is prepared as a host, and rebooted if its driver needs that"]
            plan.add(
                Change(spec.name, title, lambda: self._bring_up(is_new), details=details, stage="cluster")
            )
        elif self.record.exists():
            plan.notes.append(
                f"for the VMs as hosts, and the queue, see `gpuyard plan {self.record.spec_file}`"
            )
        plan.after_removals = lambda _: self._bring_up(is_agreed=self._has_run)

    def finish(self) -> None:
        if not self._has_run:
            self._bring_up(is_agreed=False)

    def _bring_up(self, is_agreed: bool) -> None:
        """Older hosts may need changes too, so unless all are new, it shows those and asks."""
        from gpuyard.cli.host_cluster import bring_up
        from gpuyard.kube.drain import Nodes

        earlier = self._earlier_pools()
        gone = {host for pool in earlier.values() for host in pool.hosts} - self._vms.known_names()
        if gone and self.kubeconfig.exists():
            # No cloud controller runs here to notice that a VM has gone.
            nodes = Nodes(self.kubeconfig)
            for name in (each for each in nodes.names if each.partition(".")[0] in gone):
                nodes.delete(name)
        document = self._vms.host_document(earlier)
        document["kubernetes"]["kubeconfig"] = str(self.kubeconfig.absolute())
        self._write_record(document)
        options = replace(
            self._options,
            spec_file=self.record.spec_file,
            pools=None,
            kubeconfig=None,
            yes=self._options.yes or is_agreed,
            as_json=False,
        )
        with redirect_stdout(sys.stderr if self._options.as_json else sys.stdout):
            try:
                bring_up(required(self.record.read()), options, self._bundle_file)
            except typer.Exit:
                raise GpuyardError("not every VM is ready, as it says above; try again") from None
        self._has_run = True

    def forget_cluster(self) -> None:
        from gpuyard.formation.kubeconfig import forget_cluster

        # The kubeconfig may be outside the cluster's folder.
        if spec := self.record.read():
            forget_cluster(spec)
        super().forget_cluster()

    def removal(self) -> Change | None:
        from gpuyard.deploy import queue
        from gpuyard.deploy.site import Site

        if not (spec := self.record.read()):
            return None
        contents = self._bundle.contents
        site = Site(self.kubeconfig, self._bundle.helm(), contents.gpuyard_image, contents.job_image)
        steps = queue.plan_removal(spec, site)
        return (
            Change(spec.name, "Remove the queue", lambda: queue.remove(spec, site, progress), details=steps)
            if steps
            else None
        )


def steps_for(
    infrastructure: Infrastructure, options: ChangeOptions, bundle_file: Path | None
) -> ClusterSteps:
    if isinstance(infrastructure, VirtualMachines):
        return VirtualMachineSteps(infrastructure, options, bundle_file)
    assert isinstance(infrastructure, ManagedCluster)
    return ManagedSteps(infrastructure, options, bundle_file)
