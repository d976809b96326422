"""The settings for VMware TKGI."""

import json
from decimal import Decimal
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field

from gpuyard.spec.fields import Line, LineOrNumber, Name, OwnPath, Size, Table, Texts, Url, Version


def _as_json(value: object) -> object:
    """Turn TOML's decimals and dates into what Helm takes."""
    return json.loads(
        json.dumps(value, default=lambda each: float(each) if isinstance(each, Decimal) else str(each))
    )


Build = Annotated[int, Field(ge=1)]
HelmValues = Annotated[dict[str, Any], BeforeValidator(_as_json)]


class TkgiZone(Table):
    """An availability zone of the compute profile. TKGI takes them only with NSX."""

    cpi: Line
    """The CPI's id, from `bosh cpi-config`."""
    datacenter: Line
    """The vSphere data centre."""
    cluster: Line
    """The vSphere cluster."""
    host_group: Line | None = None
    """A host group of that cluster."""
    drs_rule: Literal["MUST", "SHOULD"] = "MUST"
    """SHOULD is for stretched vSAN."""


class Esxi(Table):
    """An ESXi host that has GPUs."""

    gpu: Line
    """Its cards' model or PCI ids."""
    gpus: Size
    """How many cards it has."""
    use: Literal["passthrough", "vgpu"] = "passthrough"
    """A host does one or the other."""
    zone: Line | None = None
    """Its availability zone."""
    version: Version | None = None
    """ESXi's version, such as "7.0.3" for 7.0 Update 3."""
    build: Build | None = None
    """Its build number."""


class Operator(Table):
    """NVIDIA's GPU Operator."""

    repository: Url = "https://helm.ngc.nvidia.com/nvidia"
    """The chart's Helm repository."""
    version: LineOrNumber | None = None
    """The chart's version, in place of the one that gpuyard pins."""
    driver_repository: Line | None = None
    """The registry and path of a custom driver image. vGPUs need one, built from the guest driver."""
    driver_image: Line | None = None
    """That image's name, if it is not `driver`."""
    driver_version: LineOrNumber | None = None
    """That image's tag, without the operating system that the operator appends."""
    licence_token: OwnPath | None = None
    """The .tok file of NVIDIA's licence server, for vGPUs. `apply` then needs `kubectl`."""
    release: Annotated[str, Field(pattern=r"^[a-z0-9][-a-z0-9]*/[a-z0-9][-.a-z0-9]*$")] | None = None
    """NAMESPACE/NAME of the Helm release, to take over one that someone else installed."""
    values: HelmValues = {}
    """Your own values for the chart. They win over those that gpuyard derives."""


class Tkgi(Table):
    """The cluster on VMware TKGI."""

    hostname: str
    """Its external host name, which is fixed once it exists."""
    plan: str
    """Its TKGI plan, which is fixed too."""
    network_profile: Line | None = None
    """Its network profile, given when it is created."""
    compute_profile: bool = False
    """Use a compute profile even for one pool. Adding one later replaces the workers."""
    chart: Literal["gpu-operator", "gpuyard", "none"] = "gpu-operator"
    """What offers the GPUs to Kubernetes."""
    agent_image: Line | None = None
    """The image for gpuyard's own chart, as repository:tag, unless `up` brings it. That chart installs no
    driver, and its settings are the GPU pools' `agent` table."""
    pull_secrets: Texts = []
    """Secrets that you put in the chart's namespace, for the custom driver's image or gpuyard's."""
    version: Version | None = None
    """TKGI's version. This and the next two are checked against the minimums."""
    vcenter: Version | None = None
    """vCenter's version, such as "7.0.3" for 7.0 Update 3."""
    vcenter_build: Build | None = None
    """vCenter's build number."""
    operator: Operator = Operator()
    zones: dict[Name, TkgiZone] = {}
    esxi: dict[Name, Esxi] = {}
    """With all of them listed, `check` counts the cards."""


class TkgiPool(Table):
    """A pool's settings on TKGI."""

    mmio_gb: Size | None = None
    """The 64-bit MMIO window, in place of the size that follows from the cards' memory."""
