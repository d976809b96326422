"""The Helm release that offers the GPUs to Kubernetes: NVIDIA's GPU Operator, or gpuyard's own chart."""

from collections import Counter
from dataclasses import dataclass
from importlib.resources import files
from typing import Any

from gpuyard import __version__
from gpuyard.catalog.files import data_table
from gpuyard.common.errors import ConflictError, RefusedError
from gpuyard.common.json_types import Json
from gpuyard.common.text import listed
from gpuyard.common.versions import parse_version
from gpuyard.hosts.survey.manifest import TKGI_CONTAINERD_CONFIG
from gpuyard.platforms.pools import mig_profiles, read_token, required, taints_of, without_empty
from gpuyard.platforms.tkgi.cards import gpu_pools
from gpuyard.platforms.tkgi.documents import mig_config_name
from gpuyard.platforms.tkgi.values import merged
from gpuyard.platforms.yaml_text import yaml_text
from gpuyard.solvers.nvidia import Pins, choose_nvidia
from gpuyard.spec.agent_file import settings_for
from gpuyard.spec.schema import ClusterSpec, Pool
from gpuyard.spec.tkgi import Tkgi

_LICENCE = "licensing-config"
MIG_CONFIG = "gpuyard-mig-config"
KUBELET_DIR = "/var/vcap/data/kubelet"
_TOOLKIT_ENV = {
    "CONTAINERD_CONFIG": TKGI_CONTAINERD_CONFIG,
    "CONTAINERD_SOCKET": "/var/vcap/sys/run/containerd/containerd.sock",
    "CONTAINERD_RUNTIME_CLASS": "nvidia",
    "CONTAINERD_SET_AS_DEFAULT": "true",
}
_GPU_TOLERATION = {"key": "nvidia.com/gpu", "operator": "Exists", "effect": "NoSchedule"}


@dataclass(frozen=True)
class Release:
    chart: str
    namespace: str
    name: str
    version: str
    source: tuple[str, ...]
    """Helm's arguments that find the chart."""
    values: Json
    licence: Json | None = None
    """The manifest with the licence token, which is applied before the chart."""

    def arguments(self, values_file: str) -> list[str]:
        place = ["--namespace", self.namespace, "--create-namespace"]
        return ["upgrade", "--install", self.name, *self.source, *place, "--values", values_file, "--wait"]


def release_of(spec: ClusterSpec) -> Release | None:
    tkgi = required(spec.tkgi)
    if tkgi.chart == "none" or not gpu_pools(spec):
        return None
    if tkgi.chart == "gpuyard":
        return Release(
            "gpuyard",
            "gpuyard",
            "gpuyard",
            __version__,
            (str(files("gpuyard") / "chart"),),
            _own_values(spec, tkgi),
        )
    version = chart_version(tkgi)
    source = ("gpu-operator", "--repo", tkgi.operator.repository, "--version", version)
    namespace, name = (tkgi.operator.release or "gpu-operator/gpu-operator").split("/")
    values = merged(_operator_values(spec, tkgi), tkgi.operator.values)
    return Release("gpu-operator", namespace, name, version, source, values, _licence(tkgi, namespace))


def chart_version(tkgi: Tkgi) -> str:
    version = tkgi.operator.version or data_table("platforms.toml")["operator"]["chart"]
    return f"v{version.removeprefix('v')}"


def chart_has(tkgi: Tkgi, feature: str) -> bool:
    first = data_table("platforms.toml")["operator"][f"first_with_{feature}"]
    return parse_version(chart_version(tkgi)) >= parse_version(first)


def _pools(spec: ClusterSpec) -> list[Pool]:
    return [spec.pools[name] for name in gpu_pools(spec)]


def _common_pin(spec: ClusterSpec, key: str) -> Any:
    """Return the value of a driver pin, on which all GPU pools must agree."""
    values = {value for pool in _pools(spec) if (value := getattr(pool.driver, key))}
    if len(values) > 1:
        raise ConflictError(
            f"the GPU Operator runs one driver in all pools, and their driver.{key} is "
            f"{listed(sorted(values))}; make them agree"
        )
    return next(iter(values), None)


def operator_driver(spec: ClusterSpec, tkgi: Tkgi) -> Json:
    """Choose one driver that suits every card of the cluster, and return the chart's values for it."""
    if _common_pin(spec, "source") == "image":
        return {"enabled": False}
    images = {int(branch): tag for branch, tag in data_table("platforms.toml")["operator"]["drivers"].items()}
    tags = {tag for tag in (tkgi.operator.driver_version, _common_pin(spec, "version")) if tag}
    branches = {parse_version(tag)[0] for tag in tags if parse_version(tag)}
    if branch := _common_pin(spec, "branch"):
        branches.add(branch)
    if len(tags) > 1 or len(branches) > 1:
        raise ConflictError("the driver's version and branch are pinned in ways that differ; keep one pin")
    pins = Pins(next(iter(branches), None), *(_common_pin(spec, key) for key in ("module", "cuda", "cudnn")))
    choice = choose_nvidia([cards.kind for cards in gpu_pools(spec).values()], pins, offered=images)
    if not (version := next(iter(tags), images.get(choice.branch.number))):
        raise ConflictError(
            f"the cards and pins need R{choice.branch.number}, for which gpuyard knows no driver image; "
            "set driver_version under [tkgi.operator]"
        )
    # Left to itself, the image picks the module by each node's own cards.
    return {"enabled": True, "version": version, "kernelModuleType": pins.module or "auto"}


def _tolerations(spec: ClusterSpec) -> list[dict[str, str]]:
    taints = {(taint.key, taint.effect) for pool in _pools(spec) for taint in taints_of(pool)}
    own = [{"key": key, "operator": "Exists", "effect": effect} for key, effect in sorted(taints)]
    return [_GPU_TOLERATION, *(each for each in own if each != _GPU_TOLERATION)]


def _operator_values(spec: ClusterSpec, tkgi: Tkgi) -> Json:
    operator = tkgi.operator
    driver = operator_driver(spec, tkgi) | without_empty(
        repository=operator.driver_repository, image=operator.driver_image, imagePullSecrets=tkgi.pull_secrets
    )
    if operator.licence_token:
        key = "secretName" if chart_has(tkgi, "drop_in") else "configMapName"
        driver["licensingConfig"] = {key: _LICENCE, "nlsEnabled": True}
    env = [{"name": name, "value": value} for name, value in _TOOLKIT_ENV.items()]
    values = {"driver": driver, "toolkit": {"enabled": True, "env": env}}
    if not chart_has(tkgi, "drop_in"):
        # The operator's default. Left out, the chart writes a null, which Helm 4's way of applying refuses.
        values["validator"] = {"plugin": {"env": [{"name": "WITH_WORKLOAD", "value": "false"}]}}
    if (tolerations := _tolerations(spec)) != [_GPU_TOLERATION]:
        values["daemonsets"] = {"tolerations": tolerations}
        values["node-feature-discovery"] = {"worker": {"tolerations": tolerations}}
    return values | _mig_values(spec)


def _mig_values(spec: ClusterSpec) -> Json:
    """Give the MIG manager a layout for each pool. A node's label chooses among them."""
    layouts: Json = {
        mig_config_name(pool): [
            {"devices": "all", "mig-enabled": True, "mig-devices": dict(Counter(mig_profiles(pool)))}
        ]
        for pool in _pools(spec)
        if pool.mig
    }
    if not layouts:
        return {}
    layouts["all-disabled"] = [{"devices": "all", "mig-enabled": False}]
    data = {"config.yaml": yaml_text({"version": "v1", "mig-configs": layouts})}
    return {
        "mig": {"strategy": "mixed"},
        "migManager": {"config": {"create": True, "name": MIG_CONFIG, "data": data}},
    }


def _licence(tkgi: Tkgi, namespace: str) -> Json | None:
    if not tkgi.operator.licence_token:
        return None
    kind, key = ("Secret", "stringData") if chart_has(tkgi, "drop_in") else ("ConfigMap", "data")
    data = {
        "gridd.conf": "FeatureType=1\n",
        "client_configuration_token.tok": read_token(tkgi.operator.licence_token),
    }
    metadata = {"name": _LICENCE, "namespace": namespace}
    items = [
        {"apiVersion": "v1", "kind": "Namespace", "metadata": {"name": namespace}},
        {"apiVersion": "v1", "kind": kind, "metadata": metadata, key: data},
    ]
    return {"apiVersion": "v1", "kind": "List", "items": items}


def _own_values(spec: ClusterSpec, tkgi: Tkgi) -> Json:
    if not tkgi.agent_image:
        raise RefusedError(
            "gpuyard's chart needs an image; run `gpuyard up`, or set agent_image under [tkgi]"
        )
    repository, _, tag = tkgi.agent_image.rpartition(":")
    return {
        "image": {"repository": repository, "tag": tag},
        "kubeletDir": KUBELET_DIR,
        "tolerations": _tolerations(spec),
        **without_empty(
            agent=settings_for(_pools(spec)[0]),
            imagePullSecrets=[{"name": name} for name in tkgi.pull_secrets],
        ),
    }
