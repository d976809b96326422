"""The settings for YAOOK/K8s and OpenStack."""

from gpuyard.spec.access import Firewall
from gpuyard.spec.fields import Line, LineOrNumber, OwnPath, Sha256, Table, Texts, Url


class Guest(Table):
    """What cloud-init gives a VM that has a vGPU."""

    driver_url: Url
    """NVIDIA's guest driver: a .run, .deb or .rpm file. One of a newer branch than the manager's is
    refused."""
    driver_sha256: Sha256
    """The checksum of `driver_url`."""
    licence_token: OwnPath | None = None
    """The .tok file of NVIDIA's licence server. It goes into each vGPU guest's user data."""


class Yaook(Firewall):
    """YAOOK/K8s, and the OpenStack on it or elsewhere."""

    config: OwnPath | None = None
    """YAOOK/K8s's config.toml, whose GPU settings `apply` keeps in step. With Nix, a TOML file that
    default.nix imports."""
    release: LineOrNumber | None = None
    """OpenStack's release, from "queens" to "2026.2", by name or number."""
    nova: OwnPath | None = None
    """Your NovaDeployment. `render` writes a copy, without its comments, with the GPU settings added."""
    cloud: Line | None = None
    """An entry of clouds.yaml, in place of the OS_ variables. Set it to `--prune` the last pool of VMs."""
    network: Line | None = None
    """The VMs' network. Without it, `up` makes one."""
    external_network: Line | None = None
    """The network of the floating IP through which `up` reaches the VMs. By default, the cloud's only
    external one; but VMs on a `network` of yours are reached directly."""
    key_pair: Line | None = None
    """The VMs' SSH key."""
    security_groups: Texts = []
    """The VMs' security groups."""
    default_vgpu_type: Line | None = None
    """The vGPU type that has the resource class VGPU. By default, the type that was listed first."""
    guest: Guest | None = None
