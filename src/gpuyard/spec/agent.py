"""The node agent's settings: a pool's `agent` table, and the agent's own file."""

import re
from typing import Annotated, Any, Literal

from pydantic import AfterValidator, Field, ValidationInfo, field_validator
from pydantic_core import PydanticCustomError

from gpuyard.catalog.vendors import Vendor
from gpuyard.common.labels import label_problem
from gpuyard.spec.fields import HostPath, Table, Texts

Mode = Literal["device-plugin", "dra"]
Strategy = Literal["none", "single", "mixed"]
Xids = list[Annotated[int, Field(ge=1, le=9999)]]


def _refused(reason: str) -> PydanticCustomError:
    return PydanticCustomError("refused", "{reason}", {"reason": reason})


def _valid_labels(labels: dict[str, str]) -> dict[str, str]:
    for key, value in labels.items():
        if problem := label_problem(key, value):
            raise _refused(problem)
    return labels


def parse_listen(text: str) -> tuple[str, int] | None:
    found = re.fullmatch(r"(?:\[([0-9a-fA-F:.]+)]|([-A-Za-z0-9.]*)):([0-9]{1,5})", text)
    return (found[1] or found[2], int(found[3])) if found and 0 < int(found[3]) < 65536 else None


def _valid_listen(text: str) -> str:
    if not parse_listen(text):
        raise _refused('must be HOST:PORT, such as "127.0.0.1:9400", or ":9400" for every address')
    return text


class LabelRule(Table):
    """Labels for each node that has enough GPUs of a kind. With no condition, for each that has a GPU."""

    set: Annotated[dict[str, str], AfterValidator(_valid_labels)]
    """The labels, such as { tier = "training" }."""
    gpu: Texts = []
    """Only GPUs of this model or with these PCI ids count, or of any in a list."""
    vendor: Vendor | None = None
    """Only this vendor's GPUs count."""
    min_memory_gib: Annotated[int, Field(ge=1)] | None = None
    """Only GPUs with this much memory count."""
    min_count: Annotated[int, Field(ge=1, le=256)] = 1
    """How many GPUs the node needs."""


class AgentSettings(Table):
    """The node agent's settings."""

    mode: Mode = "device-plugin"
    """How the GPUs are offered."""
    mig_strategy: Strategy = "none"
    """MIG devices under a device plugin: not offered, as nvidia.com/gpu, or by their profile. In a pool with
    a `mig` table, the default is `mixed`."""
    amd_strategy: Strategy = "single"
    """AMD's partitions under a device plugin: together, each as amd.com/gpu, or by their mode."""
    model_resources: bool = False
    """Offer whole GPUs as gpuyard.io/MODEL, in place of the vendor's resource."""
    shares: Annotated[int, Field(ge=1, le=100)] = 1
    """How many containers may share a GPU's time, under a resource that ends in `.shared`."""
    shared_gpus: Texts = []
    """The models or PCI addresses that `shares` is for. By default it is for all."""
    integrated: bool = False
    """Count and offer integrated GPUs too."""
    labels: list[LabelRule] = []
    features_dir: HostPath = "/etc/gpuyard/features.d"
    """The folder whose files hold labels of your own."""
    startup_taint: Annotated[str, Field(max_length=317)] = "gpuyard.io/not-ready"
    """The key of the taint to lift once a pod can have a GPU."""
    ignored_xids: Xids = []
    """Xids that take no GPU out of service, whatever NVIDIA's catalogue says."""
    fatal_xids: Xids = []
    """Further Xids that do."""
    repair: Literal["off", "reset", "reboot"] | None = None
    """The most that the agent may do by itself to repair a GPU. By default, the server's `repair`."""
    interval: Annotated[float, Field(ge=0.1, le=86400)] = 30
    """Seconds between readings of the GPUs."""
    listen: Annotated[str, AfterValidator(_valid_listen)] | None = None
    """HOST:PORT for metrics, liveness and readiness; the chart uses its `port`. A change needs a restart."""
    metrics_token_file: HostPath | None = None
    """The file with the bearer token that /metrics asks for. Without one, only this machine can read the
    metrics. The chart sets it. Another path needs a restart."""
    dcgm_names: bool = False
    """Give the metrics under the names and labels of NVIDIA's DCGM exporter too."""
    kubelet_dir: HostPath = "/var/lib/kubelet"
    """The kubelet's --root-dir. A change needs a restart."""
    runtime_socket: HostPath | None = None
    """The container runtime's socket. That of containerd, CRI-O, k3s, RKE2, k0s, MicroK8s or TKGI is found
    by itself."""
    cdi_dir: HostPath = "/run/cdi"
    """Where CDI specs are written. The runtime must read it. A change needs a restart."""

    @field_validator("model_resources", "shares")
    @classmethod
    def _needs_a_device_plugin(cls, value: int, info: ValidationInfo) -> int:
        if info.data.get("mode") == "dra" and value != cls.model_fields[str(info.field_name)].default:
            raise _refused(
                'is for mode = "device-plugin"; under DRA a claim selects the model, and pods share a claim'
            )
        return value

    @field_validator("shared_gpus")
    @classmethod
    def _needs_shares(cls, gpus: list[str], info: ValidationInfo) -> list[str]:
        if gpus and info.data.get("shares") == 1:
            raise _refused("has no effect without shares; add shares = 2 or more")
        return gpus

    @field_validator("fatal_xids")
    @classmethod
    def _is_not_ignored(cls, xids: list[int], info: ValidationInfo) -> list[int]:
        if both := set(xids) & set(info.data.get("ignored_xids", ())):
            raise _refused(f"{min(both)} is in ignored_xids too; keep one")
        return xids

    def chosen(self) -> dict[str, Any]:
        """Return the settings that differ from their defaults."""
        return self.model_dump(include=set(AgentSettings.model_fields), exclude_defaults=True)


class Agent(AgentSettings):
    """The node agent's settings, for the Helm chart or, with `kubeconfig`, for a systemd service."""

    kubeconfig: HostPath | None = None
    """The service's kubeconfig, on the host. With it, `apply` installs the service."""
    command: HostPath = "/usr/local/bin/gpuyard"
    """Where gpuyard is installed on the host, for the service."""

    @field_validator("command")
    @classmethod
    def _needs_a_kubeconfig(cls, command: str, info: ValidationInfo) -> str:
        if info.data.get("kubeconfig", "refused already") is None:
            raise _refused("is for the agent's service, which needs kubeconfig too")
        return command
