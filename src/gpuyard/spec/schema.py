"""The shape of cluster.toml. The docstrings here become its JSON Schema and its page of the reference."""

from typing import Annotated, Any, Literal

from pydantic import Field

from gpuyard.common.host_names import Target, parse_targets
from gpuyard.common.versions import parse_version
from gpuyard.solvers.nvidia import Module, Pins
from gpuyard.spec.agent import Agent
from gpuyard.spec.fields import (
    KERNEL_PATTERN,
    USER_PATTERN,
    Count,
    HostPath,
    Line,
    Name,
    OwnPath,
    Sha256,
    Size,
    Table,
    Texts,
    Url,
    Version,
)
from gpuyard.spec.google import Gce, Gke, GkePool
from gpuyard.spec.kubernetes import Kubernetes, named_by
from gpuyard.spec.queue import Queue
from gpuyard.spec.tke import Tke, TkePool
from gpuyard.spec.tkgi import Tkgi, TkgiPool
from gpuyard.spec.yaook import Yaook

Use = Literal["containers", "passthrough", "vgpu"]


class Driver(Table):
    """The driver of a `containers` pool. With no pin, one that is installed and serves the GPUs is kept."""

    source: Literal["auto", "distribution", "vendor", "image"] = "auto"
    """Whose packages to install. `image` installs none, and keeps the driver that the host has."""
    branch: Annotated[int, Field(ge=1)] | None = None
    """NVIDIA's branch, such as 580."""
    version: Version | None = None
    """One release of NVIDIA's driver, such as "580.95.05"."""
    module: Module | None = None
    """NVIDIA's kernel module."""
    cuda: Version | None = None
    """The CUDA that the driver must run."""
    cudnn: Version | None = None
    """The cuDNN that the driver and CUDA must run."""
    rocm: Version | None = None
    """The ROCm release, which also decides amdgpu's."""
    install: list[Literal["cuda", "cudnn", "rocm"]] = []
    """Toolkits to install on the host too. Containers bring their own."""
    url: Url | None = None
    """A custom NVIDIA driver: a .run, .deb or .rpm file that installs all of it. Needs `sha256`."""
    sha256: Sha256 | None = None
    """The checksum of `url`."""

    @property
    def pins(self) -> Pins:
        branch = self.branch or (parse_version(self.version)[0] if self.version else None)
        return Pins(branch, self.module, self.cuda, self.cudnn)


class Runtime(Table):
    """The container runtime of a `containers` pool."""

    manage: bool = True
    """False leaves out the toolkit, CDI and the runtime's config, for hosts that run no containers."""
    config: HostPath | None = None
    """containerd's config file on the host, where it can't be told from the running process."""
    nvidia_default: bool = False
    """Make NVIDIA's runtime the default. It is then set to ignore an image's `NVIDIA_VISIBLE_DEVICES`."""


class Mig(Table):
    """MIG. Without this table, MIG is left as it is."""

    enabled: bool = True
    """False turns MIG off."""
    profiles: Texts = []
    """The mix for each GPU, such as ["3g.20gb", "2x1g.5gb"]."""
    gpus: list[Count] | None = None
    """The indices of the GPUs that this is for. The others are left as they are."""
    config: OwnPath | None = None
    """A mig-parted file, in place of `profiles`."""
    name: str | None = None
    """The config of that file to use."""


class Partitions(Table):
    """AMD's partition modes. One that is not given is left as it is."""

    compute: Literal["SPX", "DPX", "TPX", "QPX", "CPX"] | None = None
    """The compute partition mode."""
    memory: Literal["NPS1", "NPS2", "NPS4", "NPS8"] | None = None
    """The memory partition mode."""


class Vgpu(Table):
    """The settings of a `vgpu` pool."""

    manager_url: Url | None = None
    """NVIDIA's vGPU manager: a .run, .deb or .rpm file. Without it, the manager must be installed already."""
    manager_sha256: Sha256 | None = None
    """The checksum of `manager_url`."""
    types: dict[str, Annotated[int, Field(ge=0, le=1024)]] = {}
    """How many vGPUs of each type a host or a VM gets, such as { "T4-8Q" = 4 }. With 0, making them is left
    to others, such as Nova."""
    placement: Literal["packed", "spread"] = "packed"
    """Whether to fill one GPU before the next, or to put each vGPU on the emptiest."""
    scheduler: Literal["best-effort", "equal-share", "fixed-share"] | None = None
    """How the vGPUs of one GPU share its time."""
    time_slice_ms: Annotated[int, Field(ge=1, le=30)] | None = None
    """The time slice, for the equal and fixed share schedulers."""
    ecc_off: bool | None = None
    """Whether to turn ECC off. By default it is turned off for Maxwell cards and for A and B types."""


class Pool(Table):
    """Machines with the same cards and the same use."""

    gpu: Texts = []
    """A model or PCI ids, or a list of them for mixed hosts. Without it, a host may have any cards, and a
    platform's machine has none."""
    gpus_per_node: Annotated[int, Field(ge=1, le=256)] | None = None
    """How many GPUs each machine has; on a platform, 1 by default. Integrated ones don't count."""
    use: Use = "containers"
    """What the GPUs are prepared for. Integrated ones are never touched."""
    hosts: Texts = []
    """The machines: `[user@]name[:port]`, with ranges such as `gpu[01-16,20]`; `localhost`; or
    `@chroot/PATH` for an image."""
    nodes: Count | None = None
    """How many machines a platform is to create, over all zones, in place of `hosts`."""
    max_nodes: Count | None = None
    """How far the pool may grow. On TKE and GKE, this turns autoscaling on."""
    machine: Line | None = None
    """The platform's machine type or flavor. By default, the smallest that has the pool's GPUs."""
    image: Line | None = None
    """The platform's name for the operating system's image."""
    zones: Texts = []
    """The availability zones over which the machines are spread."""
    cpus: Size | None = None
    """Each virtual machine's CPUs."""
    memory_gb: Size | None = None
    """Each virtual machine's memory, in GiB."""
    disk_gb: Size | None = None
    """Each machine's disk, in GiB."""
    spot: bool = False
    """Whether the machines are cheaper ones that the platform may take back."""
    reservation: Line | None = None
    """The reservation that the machines come from: its name, or projects/PROJECT/reservations/NAME."""
    flex_start_hours: Annotated[int, Field(ge=1, le=168)] | None = None
    """Ask for flex-start machines, which wait for capacity, and are deleted after this many hours."""
    kernel: Annotated[str, Field(pattern=KERNEL_PATTERN)] | None = None
    """The kernel release that `containers` hosts run, as `uname -r` prints it. By default it is kept."""
    labels: dict[str, str] = {}
    """The nodes' Kubernetes labels, such as { team = "a" }."""
    taints: Texts = []
    """The nodes' taints, such as "key=value:NoSchedule"."""
    driver: Driver = Driver()
    runtime: Runtime = Runtime()
    agent: Agent | None = None
    mig: Mig | None = None
    partitions: Partitions | None = None
    vgpu: Vgpu = Vgpu()
    tkgi: TkgiPool = TkgiPool()
    tke: TkePool = TkePool()
    gke: GkePool = GkePool()

    def targets(self) -> list[Target]:
        return [target for pattern in self.hosts for target in parse_targets(pattern)]


class Ssh(Table):
    """How hosts are reached. What is not set here comes from ~/.ssh/config. Host keys are always checked."""

    user: Annotated[str, Field(pattern=USER_PATTERN)] | None = None
    """Root, or a user who may use sudo."""
    port: Annotated[int, Field(ge=1, le=65535)] | None = None
    """The port."""
    key: OwnPath | None = None
    """A private key, in place of the SSH agent's."""
    known_hosts: OwnPath | None = None
    """In place of ~/.ssh/known_hosts."""
    config: OwnPath | None = None
    """In place of ~/.ssh/config."""


class Mirrors(Table):
    """Copies of the vendors' repositories and downloads, with the same layout and signatures."""

    nvidia: Url = "https://developer.download.nvidia.com/compute/cuda/repos"
    """NVIDIA's drivers, CUDA and cuDNN."""
    nvidia_toolkit: Url = "https://nvidia.github.io/libnvidia-container"
    """NVIDIA's container toolkit."""
    amd: Url = "https://repo.radeon.com"
    """amdgpu and ROCm."""
    kubernetes: Url = "https://dl.k8s.io"
    """kubeadm, the kubelet and kubectl."""
    github: Url = "https://github.com"
    """The releases of containerd, runc and the CNI plugins."""
    helm: Url = "https://get.helm.sh"
    """Helm."""
    registries: dict[str, Url] = {}
    """By the name of a registry, such as "docker.io", where `up` and `bundle` pull its images from."""
    distribution: Url | None = None
    """The archive from which `bundle` takes Debian's or Ubuntu's own packages."""

    def urls(self) -> list[tuple[tuple[str, ...], str]]:
        """List each URL, after the keys that lead to it."""
        plain = [((key,), url) for key, url in self if isinstance(url, str)]
        return [*plain, *((("registries", name), url) for name, url in self.registries.items())]


class ClusterSpec(Table):
    """A gpuyard cluster spec."""

    version: Annotated[int, Field(ge=1, le=1)] = 1
    """The version of this format."""
    name: Name
    """The cluster's name."""
    platform: Literal["hosts", "tkgi", "tke", "gke", "gce", "yaook"] = "hosts"
    """Where the machines are. Each but `hosts` has a table of its name."""
    known_good: OwnPath | None = None
    """The file of verified set-ups, in place of ~/.config/gpuyard/known-good.toml."""
    pools: dict[Name, Pool]
    imported: dict[Name, Texts] = {}
    """For each pool, the ids of what gpuyard did not make and may change. `gpuyard import` writes it."""
    ssh: Ssh = Ssh()
    kubernetes: Kubernetes = Kubernetes()
    queue: Queue = Queue()
    mirrors: Mirrors = Mirrors()
    tkgi: Tkgi | None = None
    tke: Tke | None = None
    gke: Gke | None = None
    gce: Gce | None = None
    yaook: Yaook = Yaook()

    def node_pools(self) -> dict[str, Pool]:
        """The pools whose hosts are Kubernetes nodes. The others' GPUs are for virtual machines."""
        return {name: pool for name, pool in self.pools.items() if pool.use == "containers"}

    def control_plane(self) -> list[Target]:
        hosts = [target for pool in self.node_pools().values() for target in pool.targets()]
        found = (
            host for pattern in self.kubernetes.control_plane for host in named_by(pattern, hosts).values()
        )
        return [host for host in found if host]


def json_schema() -> dict[str, Any]:
    return {"$schema": "https://json-schema.org/draft/2020-12/schema", **ClusterSpec.model_json_schema()}
