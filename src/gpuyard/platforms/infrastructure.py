"""What a platform's pools stand on: the network, the firewall and the cluster, and the way in to them."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from pathlib import Path
from typing import Any

from gpuyard.common.json_types import Json
from gpuyard.common.paths import user_state
from gpuyard.platforms.differences import Settings, differences
from gpuyard.platforms.interface import Change, PlanRequest, Stage
from gpuyard.platforms.pools import digest, own_description, own_name
from gpuyard.spec.schema import ClusterSpec, Pool

SYSTEM_POOL = "system"
"""It runs the queue's server, and on VMs the control plane, so that GPU pools can come and go."""


@dataclass(frozen=True)
class Resource:
    """One thing that gpuyard makes besides machines."""

    kind: str
    name: str
    find: Callable[[], Any]
    """Returns it, or None. Raises NameTakenError if something that is not the spec's has its name."""
    create: Callable[[], object]
    """Makes it, and waits until it can be used."""
    delete: Callable[[Any], object]
    settings: Settings = field(default_factory=dict)
    update: Callable[[Any], Change | None] = lambda _: None
    """Returns the change that it needs, if it differs from the spec or an earlier run left it unfinished."""
    needs_machines: bool = False
    is_wanted: bool = True

    @property
    def stage(self) -> Stage:
        return "cluster" if self.needs_machines else "infrastructure"

    def change(self) -> Change | None:
        live = self.find()
        if not self.is_wanted:
            return replace(self.deletion(live), needs="prune", stage="cluster") if live else None
        if live:
            return replace(change, stage=self.stage) if (change := self.update(live)) else None
        found = differences({}, self.settings)
        return Change(self.name, f"Create the {self.kind}", self.create, differences=found, stage=self.stage)

    def deletion(self, live: Any) -> Change:
        stage: Stage = "cluster" if self.needs_machines else "cleanup"
        return Change(self.name, f"Delete the {self.kind}", partial(self.delete, live), stage=stage)


class Infrastructure(ABC):
    def __init__(self, request: PlanRequest) -> None:
        self.request, self.spec, self.retries = request, request.spec, request.retries
        self.name, self.description = own_name(self.spec), own_description(self.spec)

    @property
    @abstractmethod
    def place(self) -> str:
        """Say where the cluster is, in words that tell it from another of the same name."""

    @cached_property
    def folder(self) -> Path:
        """The folder on this machine that holds the cluster's kubeconfig, and what else leads to it."""
        return user_state() / "clusters" / f"{self.spec.name}-{digest([self.spec.platform, self.place])}"

    @property
    @abstractmethod
    def is_own(self) -> bool:
        """Whether gpuyard has made the cluster itself or is about to, and not just some machines."""

    def missing_programs(self) -> Iterator[str]:
        """Name the programs that `up` needs on this machine and does not find."""
        return iter(())

    def obstacles(self) -> Iterator[str]:
        """Name what a person must settle before anything can be made."""
        return iter(())

    def removal_obstacles(self) -> Iterator[str]:
        """Name what is not gpuyard's, and would be lost with what is."""
        return iter(())

    @abstractmethod
    def resources(self) -> list[Resource]:
        """List all that gpuyard may have made, each after what it depends on."""

    def pool_request(self) -> PlanRequest:
        """Return the request for the pools, whose spec names what gpuyard has made or is about to."""
        return self.request

    def removals(self, request: PlanRequest) -> list[Change]:
        """Plan the deletion of all machines that gpuyard made. Imported ones stay."""
        from gpuyard.platforms.table import platform_of  # That table imports the platforms, and they this.

        nothing = request.spec.model_copy(update={"pools": {}, "imported": {}})
        return platform_of(self.spec).plan(replace(request, spec=nothing)).changes


class ManagedCluster(Infrastructure):
    """A platform that runs Kubernetes itself."""

    has_agent = False
    """Whether gpuyard's agent offers the GPUs, and not the platform's own plugin."""
    disk_provisioner: str | None = None
    """The CSI driver for a storage class of gpuyard's own, where clusters come without a default one."""

    @property
    def has_system_pool(self) -> bool:
        return self.is_own

    @abstractmethod
    def kubeconfig(self) -> str | None:
        """Fetch an administrator's kubeconfig, or return None while the cluster can't be reached yet."""

    def with_queue(self, request: PlanRequest) -> PlanRequest:
        """Leave out of the pools' request what installing the queue does."""
        return request

    def chart_values(self) -> Json:
        return {}


@dataclass(frozen=True)
class VirtualMachine:
    id: str
    name: str
    pool: str
    address: str
    host_keys: Callable[[], Sequence[str]]
    """Reads its public SSH keys, each with its type, from the platform. A VM that boots has none."""
    ssh_options: dict[str, str] = field(default_factory=dict)


def with_settings(spec: ClusterSpec, system: Pool | None, **keys: object) -> ClusterSpec:
    """Return the spec with these keys in its platform's table, and with a system pool unless it has one."""
    table = getattr(spec, spec.platform).model_copy(update=keys)
    pools = {SYSTEM_POOL: system, **spec.pools} if system else spec.pools
    return spec.model_copy(update={spec.platform: table, "pools": pools})


def system_pool_obstacles(spec: ClusterSpec) -> Iterator[str]:
    pool = spec.pools.get(SYSTEM_POOL)
    if pool and (not pool.nodes or pool.spot or pool.flex_start_hours or pool.taints):
        yield (
            f"the pool {SYSTEM_POOL} runs the cluster's own services, so it needs a node that stays and has "
            "no taint; change it, or give it another name"
        )
