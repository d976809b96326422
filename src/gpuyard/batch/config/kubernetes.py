"""The tables `[kubernetes]` and `[users]` of config.toml."""

import posixpath
from typing import Annotated, Literal, Self

from pydantic import AfterValidator, BaseModel, ConfigDict, Field, model_validator

from gpuyard.catalog.kinds import find_kind
from gpuyard.catalog.mig import cards_of
from gpuyard.common.errors import GpuyardError, RefusedError
from gpuyard.common.text import listed
from gpuyard.jobs.folders import is_below

Name = Annotated[str, Field(pattern=r"^[A-Za-z0-9_][A-Za-z0-9_.+-]*$")]
Id = Annotated[int, Field(ge=0, lt=2**31)]
Folder = Annotated[str, Field(pattern=r"^/[^:\x00-\x1f]*$"), AfterValidator(posixpath.normpath)]
Seconds = Annotated[float, Field(gt=0, le=86400)]


class Table(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False, use_attribute_docstrings=True)


class UserConfig(Table):
    uid: Id | None = None
    """The user's uid. Without it, the uid, groups and home come from the server's machine."""
    gid: Id | None = None
    """The user's primary gid. By default it equals the uid."""
    groups: dict[Name, Id] = Field(default_factory=dict)
    """Further groups, each with its gid."""
    home: Folder | None = None
    """The user's home folder. By default it is `/home/NAME`."""
    subjects: tuple[str, ...] = ()
    """The Kubernetes user names that sign in as this user, such as `system:serviceaccount:ci:runner`."""
    projects: tuple[Name, ...] = ()
    """Projects that the user may use whatever their groups. The first is the default."""

    @model_validator(mode="after")
    def _has_uid(self) -> Self:
        if self.uid is None and (self.gid is not None or self.groups or self.home):
            raise ValueError("gid, groups and home need a uid beside them")
        return self


class SharedVolume(Table):
    path: Folder
    """Where jobs have it mounted. Use the same path as on the machines where users submit jobs."""
    claim: str | None = None
    """A PersistentVolumeClaim in the jobs' namespace."""
    nfs: str | None = Field(default=None, pattern="^.+:/")
    """An export, as `SERVER:/PATH`."""
    host_path: Folder | None = None
    """A folder in which every node has the same file system mounted."""
    read_only: bool = False
    """Mount it read-only."""

    @model_validator(mode="after")
    def _has_one_source(self) -> Self:
        if sum(map(bool, (self.claim, self.nfs, self.host_path))) != 1:
            raise ValueError("give one of claim, nfs and host_path")
        return self


class GangConfig(Table):
    timeout_s: Seconds = 600
    """Seconds that a job's pods wait for each other to start. After that, the job is queued again."""
    topology_labels: tuple[str, ...] = ("gpuyard.io/rack", "topology.kubernetes.io/zone")
    """Node labels that group nodes, such as rack and then zone. A job gets the smallest group it fits in."""
    resources: dict[str, Annotated[int, Field(ge=1)]] = Field(default_factory=dict)
    """Further resources for each of the job's pods, such as `"rdma/hca" = 1`."""
    annotations: dict[str, str] = Field(default_factory=dict)
    """Annotations for each of the job's pods, such as Multus's `k8s.v1.cni.cncf.io/networks`."""
    check_gpus: bool = False
    """Have each node's agent run a small kernel on the job's GPUs before the job begins."""
    host_network: bool = False
    """Run the job's pods in their nodes' network."""
    rdma: bool = False
    """Give the job's pods the InfiniBand or RoCE devices that the agent offers, and for RoCE their nodes'
    network too. `gpuyard up` sets it."""


class GrowingPool(Table):
    max_nodes: int = Field(ge=1, le=10_000)
    """The most nodes that the pool can grow to. A job that would fit the pool at that size is accepted."""
    gpu: str | None = None
    """The GPUs' model."""
    gpus_per_node: int = Field(default=1, ge=1, le=64)
    """The GPUs in each node. It is used only together with `gpu`."""
    mig: str | None = None
    """The MIG profile into which a device plugin cuts every card, as on GKE."""
    shares: int = Field(default=1, ge=1, le=48)
    """The number of pods among which a device plugin shares each card or MIG instance."""
    cpus: float = Field(default=8, gt=0)
    """The CPUs that a node has for jobs. Once the pool has a node, its real figure is used."""
    memory_mib: int = Field(default=32768, ge=1)
    """The memory that a node has for jobs. Once the pool has a node, its real figure is used."""
    dra: bool = False
    """Its nodes offer their GPUs through gpuyard's DRA driver."""
    node_selector: dict[str, str] = Field(default_factory=dict)
    """The labels of its nodes. By default `gpuyard.io/pool = NAME`."""

    @property
    def devices_per_node(self) -> int:
        if not self.mig:
            return self.gpus_per_node * self.shares
        cards = cards_of(find_kind(self.gpu or ""))
        profiles = {each.name: each.most for card in cards for each in card.profiles}
        if self.mig not in profiles:
            raise RefusedError(f"{self.gpu} has no MIG profile {self.mig}; it has {listed(profiles)}")
        return self.gpus_per_node * profiles[self.mig] * self.shares

    @model_validator(mode="after")
    def _has_valid_parts(self) -> Self:
        if (self.mig or self.shares > 1) and (self.dra or not self.gpu):
            raise ValueError("mig and shares need gpu, and don't go with dra")
        try:
            _ = self.devices_per_node
        except GpuyardError as error:
            raise ValueError(str(error)) from error
        return self


class KubernetesConfig(Table):
    image: str | None = None
    """The image of jobs that name none. `serve --image` overrides it."""
    image_pull_policy: Literal["Always", "IfNotPresent", "Never"] | None = None
    """The pods' image pull policy. By default Kubernetes chooses it by the image's tag."""
    image_pull_secrets: tuple[str, ...] = ()
    """The Secrets, in the jobs' namespace, with which images are pulled."""
    node_selector: dict[str, str] = Field(default_factory=dict)
    """Only nodes with these labels are used."""
    tolerations: tuple[str, ...] = (
        "nvidia.com/gpu",
        "amd.com/gpu",
        "gpu.intel.com/i915",
        "k8s.yaook.cloud/gpu-node",
    )
    """The keys of the taints that jobs tolerate."""
    priority_class: str | None = None
    """The PriorityClass of the jobs' pods."""
    runtime_class: str | None = None
    """The RuntimeClass of pods that have GPUs, such as `nvidia`."""
    cpus_per_slot: float = Field(default=1, ge=0.001, le=1024)
    """The CPU that a pod requests for each slot."""
    shm_mib: int = Field(default=16384, ge=1)
    """The size of `/dev/shm` in a job without a memory limit. With one, it is that limit."""
    volumes: tuple[SharedVolume, ...] = ()
    """Shared file systems that are mounted in every job."""
    max_folder_mib: int = Field(default=256, ge=1)
    """The largest working folder that travels with a job, where no volume shares it."""
    host_paths: tuple[Folder, ...] = ()
    """The exact paths of a node that a job may ask to have mounted."""
    trust_images: bool = False
    """Allow any image where the runtime would let its `/etc/group` add groups: containerd before 2.0."""
    allow_root: bool = False
    """Let root submit jobs to a shared server."""
    guest_uid: Id | None = None
    """The uid and gid of Kubernetes users that `[users]` does not map. Without it they are refused."""
    start_timeout_s: Seconds = 1800
    """Seconds that a pod may take to start. After that, its task is queued again."""
    pull_timeout_s: Seconds = 120
    """Seconds for which pulling an image may keep failing. After that, the job waits and is tried again."""
    gangs: GangConfig = GangConfig()
    """Settings for jobs that run on several nodes."""
    pools: dict[Name, GrowingPool] = Field(default_factory=dict)
    """Node pools that a cluster autoscaler can grow."""
    max_demand_pods: int = Field(default=32, ge=0, le=1000)
    """The most pending pods that show the autoscaler what waits."""

    def for_folder(self, cwd: str | None, folder_key: str | None) -> Self:
        """A folder that was sent all the same is not the cluster's, so its job lacks the volumes above it."""
        if not (cwd and folder_key):
            return self
        volumes = tuple(each for each in self.volumes if not is_below(cwd, each.path))
        return self if volumes == self.volumes else self.model_copy(update={"volumes": volumes})
