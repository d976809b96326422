"""A TKGI cluster's kubeconfig, and its removal. TKGI makes the network and the cluster with the pools."""

import re
from collections.abc import Iterator
from dataclasses import replace
from functools import cached_property, partial
from pathlib import Path
from tempfile import TemporaryDirectory

import yaml

from gpuyard.common.errors import GpuyardError, RefusedError
from gpuyard.common.files import read_text
from gpuyard.common.json_types import Json
from gpuyard.common.text import counted
from gpuyard.platforms.errors import ServiceError
from gpuyard.platforms.idempotency import forget
from gpuyard.platforms.infrastructure import ManagedCluster, Resource, with_settings
from gpuyard.platforms.interface import Change, PlanRequest
from gpuyard.platforms.pools import required
from gpuyard.platforms.tkgi.charts import KUBELET_DIR
from gpuyard.platforms.tkgi.comparison import check_is_own, record_subject
from gpuyard.platforms.tkgi.programs import Cluster, profile_names, read_cluster, require, run


class TkgiInfrastructure(ManagedCluster):
    disk_provisioner = "csi.vsphere.vmware.com"

    def __init__(self, request: PlanRequest) -> None:
        super().__init__(request)
        self._tkgi = required(self.spec.tkgi)
        self.has_agent = self._tkgi.chart == "gpuyard"

    @property
    def place(self) -> str:
        return self._tkgi.hostname.lower()

    def _read(self) -> Cluster | None:
        return self.retries.call(partial(read_cluster, self.spec.name))

    @cached_property
    def _live(self) -> Cluster | None:
        return self._read()

    @property
    def is_own(self) -> bool:
        """Only `up` and `down` need to know, and each look at TKGI is slow."""
        return self.request.is_whole_cluster and not self.spec.imported

    @property
    def has_system_pool(self) -> bool:
        """TKGI demands a pool without taints, which serves as well."""
        return False

    def missing_programs(self) -> Iterator[str]:
        for program in ("tkgi", "kubectl", *["helm"] * (self._tkgi.chart == "gpu-operator")):
            try:
                require(program)
            except GpuyardError as error:
                yield str(error)

    def obstacles(self) -> Iterator[str]:
        if self.request.is_whole_cluster and (given := self.request.kubeconfig):
            try:
                context = yaml.safe_load(read_text(given))["current-context"]
            except (yaml.YAMLError, KeyError, TypeError):
                context = None
            if context != self.spec.name:
                yield f"the current context of {given} is not {self.spec.name}; switch to that one"

    def removal_obstacles(self) -> Iterator[str]:
        if not (self._live and self.is_own):
            return
        try:
            check_is_own(self.spec, self._live)
        except RefusedError as error:
            yield str(error)
        if self._live.hostname.lower() != self.place:
            yield f"TKGI's cluster {self.spec.name} is at {self._live.hostname}, so it is not the spec's"

    def with_queue(self, request: PlanRequest) -> PlanRequest:
        # The queue's release of gpuyard's chart has the agent too.
        return (
            replace(request, spec=with_settings(request.spec, None, chart="none"))
            if self.has_agent
            else request
        )

    def chart_values(self) -> Json:
        return {
            "kubeletDir": KUBELET_DIR,
            "imagePullSecrets": [{"name": each} for each in self._tkgi.pull_secrets],
        }

    def resources(self) -> list[Resource]:
        return []

    def removals(self, request: PlanRequest) -> list[Change]:
        if not self.is_own:
            return []
        name, changes = self.spec.name, []
        if self._live:
            title = f"Delete the cluster, and its {counted(self._live.workers, 'worker')}"
            changes.append(Change(name, title, self._delete, stage="cleanup"))
        for profile in self.retries.call(profile_names):
            if re.fullmatch(rf"{re.escape(name)}-[0-9a-f]{{8}}", profile):
                delete = partial(self.retries.call, partial(_delete_profile, profile))
                changes.append(Change(profile, "Delete the compute profile", delete, stage="cleanup"))
        return changes

    def _delete(self) -> None:
        name, was_sent = self.spec.name, False

        def progress() -> str | None:
            nonlocal was_sent
            if not (cluster := read_cluster(name)):
                return None
            if cluster.state in ("succeeded", "failed"):
                if not was_sent:
                    run(["tkgi", "delete-cluster", name, "--non-interactive"])
                    was_sent = True
                elif (cluster.action, cluster.state) == ("DELETE", "failed"):
                    raise ServiceError(
                        f"DELETE failed: {cluster.description}; fix the cause, and run `down` again"
                    )
            return cluster.description or cluster.state

        self.retries.wait(name, progress)
        forget(record_subject(self.spec))

    def kubeconfig(self) -> str | None:
        live = self._read()
        if not live or live.action == "DELETE" or (live.action == "CREATE" and live.state != "succeeded"):
            return None
        with TemporaryDirectory(prefix="gpuyard-") as folder:
            path = Path(folder, "kubeconfig")
            self.retries.call(lambda: run(["tkgi", "get-credentials", self.spec.name], kubeconfig=path))
            return read_text(path)


def _delete_profile(name: str) -> None:
    if name in profile_names():
        run(["tkgi", "delete-compute-profile", name, "--non-interactive"])
