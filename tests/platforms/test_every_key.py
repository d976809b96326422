"""Each key of a spec, once changed, leads to a change or a refusal, or has a stated reason not to."""

import json
from pathlib import Path
from typing import get_args

import pytest

from gpuyard.platforms.table import PLATFORMS, platforms_with
from gpuyard.spec.fields import Table
from gpuyard.spec.schema import ClusterSpec, Pool
from tests.platforms import specs

A = "pools.a."
FOR_UP = "is for what `up` makes, and is compared where that exists"
ZONE = {"cpi": "c", "datacenter": "d", "cluster": "k"}
VGPU = {f"{A}use": "vgpu", f"{A}gpus_per_node": None, f"{A}vgpu.types": {"A100D-20C": 1}}
GUEST_IMAGE = {
    "tkgi.operator.driver_repository": "example.org/gpu",
    "tkgi.operator.driver_version": "580.95.05",
}
CUDA = {f"{A}driver.version": "470.182.03", f"{A}driver.cuda": "11.4.3", f"{A}driver.cudnn": "8.2.4"}


def keys_of(table, prefix):
    for name, field in table.model_fields.items():
        kinds = (field.annotation, *get_args(field.annotation))
        inner = next((each for each in kinds if isinstance(each, type) and issubclass(each, Table)), None)
        yield from keys_of(inner, f"{prefix}{name}.") if inner else [prefix + name]


def all_keys(platform):
    pool = {A + key for key in keys_of(Pool, "") if platform in platforms_with(key.split(".")[:2])}
    return pool | {key for key in keys_of(ClusterSpec, "") if key.startswith(f"{platform}.")}


def in_pool(**values):
    return {A + key.replace("__", "."): value for key, value in values.items()}


class With(dict):
    """A key's new value, with the other keys that have to change for the spec to stay valid."""


# For each platform: what differs from its small spec at first, each key's new value, and the keys that
# have no counterpart on the platform, by the reason.
GKE = (
    in_pool(gpu="A100-40GB", gke__sharing="time", gke__clients=2),
    in_pool(
        gpu="A100-80GB",
        gpus_per_node=2,
        nodes=3,
        max_nodes=4,
        machine="a2-highgpu-2g",
        image="UBUNTU_CONTAINERD",
        zones=["us-central1-b"],
        disk_gb=200,
        spot=True,
        reservation="r",
        flex_start_hours=With(in_pool(flex_start_hours=4, nodes=0, max_nodes=2)),
        labels={"a": "b"},
        taints=["a:NoSchedule"],
        mig__profiles=["1g.5gb"],
        gke__driver="latest",
        gke__sharing="mps",
        gke__clients=3,
        gke__accelerator="nvidia-other",
    )
    | {"gke.service_account": "nodes@example.org", "gke.network": "other", "gke.subnetwork": "other"},
    {
        FOR_UP: "gke.allowed_sources",
        "says where the cluster is": "gke.project gke.location gke.cluster gke.endpoint gke.compute_endpoint",
        "has one valid value": f"{A}use {A}hosts",
    },
)
GCE = (
    {},
    in_pool(
        gpu="V100",
        gpus_per_node=With(in_pool(gpus_per_node=2, machine="n1-standard-8")),
        nodes=3,
        machine="n1-highmem-8",
        image="family/other",
        zones=["us-central1-b"],
        disk_gb=200,
        spot=True,
        reservation="r",
        flex_start_hours=4,
    )
    | {
        "gce.service_account": "hosts@example.org",
        "gce.zone": "us-central1-b",
        "gce.network": "other",
        "gce.subnetwork": "other",
        "gce.public_ip": True,
    },
    {
        FOR_UP: "gce.allowed_sources",
        "says where the project is": "gce.project gce.compute_endpoint",
        "has one valid value": f"{A}use {A}hosts",
        "goes into hosts.toml, whose own plan compares it": f"{A}driver. {A}runtime. {A}agent. {A}mig. "
        f"{A}labels {A}taints",
    },
)
TKE_VALUES = in_pool(
    gpu=With(in_pool(gpu="V100")),
    gpus_per_node=2,
    nodes=3,
    machine="GT4.8XLARGE192",
    image="img-other",
    zones=["ap-guangzhou-7"],
    disk_gb=200,
    labels={"a": "b"},
    taints=["a:NoSchedule"],
    mig__profiles=["7x1g.5gb"],
    driver__version="470.82.01",
    driver__cuda=With(in_pool(driver__cuda="11.2.2", tke__cudnn_file="cudnn.tgz")),
    driver__cudnn=None,
    driver__url=With(in_pool(driver={"url": "https://example.org/driver.run"})),
    driver__source=With(in_pool(driver={"source": "image"})),
    tke__disk_type="CLOUD_SSD",
    tke__existing=With(in_pool(nodes=None, gpu="V100", tke={"existing": ["ins-1a2b3c4d"]})),
) | {
    "tke.vpc": "vpc-2",
    "tke.subnets": {"ap-guangzhou-6": "subnet-16", "ap-guangzhou-7": "subnet-7"},
    "tke.security_groups": ["sg-2"],
    "tke.key_pair": "skey-1",
}
TKE_OTHERS = {
    FOR_UP: "tke.allowed_sources",
    "says where the cluster is": "tke.region tke.cluster tke.endpoint",
    "is only for `check`": "tke.kubernetes tke.masters",
    "has one valid value": f"{A}use {A}hosts",
    "names the installer of a version that is compared": f"{A}tke.cuda_file {A}tke.cudnn_file",
}
TKE_POOL = (
    in_pool(gpu="A100-40GB") | CUDA,
    TKE_VALUES | in_pool(max_nodes=4, spot=True, tke__mode="instances"),
    TKE_OTHERS,
)
TKE_INSTANCES = (
    in_pool(gpu="A100-40GB", tke__mode="instances") | CUDA,
    TKE_VALUES | in_pool(tke__mode="node-pool"),
    TKE_OTHERS | {"is only for node pools": f"{A}max_nodes {A}spot"},
)
TKGI = (
    in_pool(zones=["z"]) | {"tkgi.zones.z": ZONE | {"host_group": "g"}, "tkgi.zones.y": ZONE},
    in_pool(
        gpu="10de:2331",
        gpus_per_node=2,
        use=With(VGPU | GUEST_IMAGE),
        vgpu__types=With(VGPU | GUEST_IMAGE),
        nodes=3,
        max_nodes=4,
        zones=["y"],
        cpus=8,
        memory_gb=64,
        disk_gb=64,
        labels={"a": "b"},
        taints=["a:PreferNoSchedule"],
        mig__profiles=["7x1g.10gb"],
        tkgi__mmio_gb=1024,
        driver__source="image",
        driver__branch=570,
        driver__version="580.95.05",
        driver__module="proprietary",
    )
    | {
        f"tkgi.zones.{key}": With({f"tkgi.zones.z.{key}": "SHOULD"})
        for key in (*ZONE, "host_group", "drs_rule")
    }
    | {
        "tkgi.hostname": "other.example.com",
        "tkgi.plan": "large",
        "tkgi.network_profile": "other",
        "tkgi.compute_profile": With(in_pool(zones=None) | {"tkgi.compute_profile": False}),
        "tkgi.chart": With({"tkgi.chart": "gpuyard", "tkgi.agent_image": "example.org/gpuyard:1"}),
        "tkgi.pull_secrets": ["secret"],
        "tkgi.operator.version": "v25.3.2",
        "tkgi.operator.driver_repository": "example.org/gpu",
        "tkgi.operator.driver_image": "other",
        "tkgi.operator.driver_version": "580.95.05",
        "tkgi.operator.licence_token": "t.tok",
        "tkgi.operator.release": "other/other",
        "tkgi.operator.values": {"dcgm": {"enabled": True}},
    },
    {
        "is only for `check`": "tkgi.version tkgi.vcenter tkgi.vcenter_build tkgi.esxi.",
        "has one valid value": f"{A}hosts",
        "says where the chart is": "tkgi.operator.repository",
        "only narrows the choice of the driver, which is compared": f"{A}driver.cuda {A}driver.cudnn",
        "is a value of gpuyard's chart, and all values are compared": f"{A}agent. tkgi.agent_image",
    },
)
YAOOK = (
    {
        "pools.compute": {"hosts": ["cmp01"], "use": "vgpu", "vgpu": {"types": {"T4-8Q": 0, "T4-16Q": 1}}},
        "yaook.release": "2024.1",
        "yaook.guest": {"driver_url": "https://example.org/grid-580.95.05.deb", "driver_sha256": "0" * 64},
        **in_pool(machine=None, gpu="T4", use="vgpu", vgpu__types={"T4-8Q": 1}),
    },
    in_pool(
        nodes=3,
        machine="g1",
        image="debian-13",
        zones=["az2"],
        cpus=8,
        memory_gb=64,
        disk_gb=200,
        vgpu__types={"T4-16Q": 1},
        use=With(in_pool(use="passthrough", vgpu=None, machine="g1")),
    )
    | {
        "yaook.network": "other",
        "yaook.key_pair": "other",
        "yaook.security_groups": ["other"],
        "yaook.default_vgpu_type": "T4-16Q",
        "yaook.guest.driver_url": "https://example.org/grid-580.105.08.deb",
        "yaook.guest.driver_sha256": "1" * 64,
        "yaook.guest.licence_token": "t.tok",
    },
    {
        FOR_UP: f"yaook.allowed_sources yaook.external_network {A}labels {A}taints",
        "says where the cloud or a file is": "yaook.cloud yaook.config yaook.nova",
        "must agree with vgpu.types, which is compared": f"{A}gpu {A}gpus_per_node",
        "is for Nova's own settings, which `render` writes": f"yaook.release {A}hosts {A}vgpu.placement",
        "goes into YAOOK/K8s's config.toml, which has its own tests": f"{A}vgpu.manager_url",
    },
)


CASES = [
    ("gce", "google", GCE),
    ("tke", "tke", TKE_POOL),
    ("gke", "google", GKE),
    ("tke", "tke", TKE_INSTANCES),
    ("tkgi", "tkgi", TKGI),
    ("yaook", "cloud", YAOOK),
]


def test_every_key_of_every_platform_is_accounted_for():
    assert {platform for platform, _, _ in CASES} == set(PLATFORMS)
    for platform, _, (_, values, others) in CASES:
        exempt = " ".join(others.values()).split()
        tables = tuple(each for each in exempt if each.endswith("."))
        assert set(values) == {
            key for key in all_keys(platform) if key not in exempt and not key.startswith(tables)
        }


@pytest.mark.parametrize(
    ("platform", "account", "case"),
    [*CASES[:2], *(pytest.param(*each, marks=pytest.mark.slow) for each in CASES[2:])],
)
def test_every_key_that_differs_leads_to_a_change_or_a_refusal(cli, request, platform, account, case):
    first, values, _ = case
    Path("t.tok").write_text("dummy.licence.token")
    specs.use(cli, platform, request.getfixturevalue(account), first)
    saved = ("--snapshots", "saved") if platform == "yaook" else ()
    cli.succeeds("apply", "--yes", *saved)
    cli.succeeds("plan", "--exit-code", *saved)
    text, unnoticed = cli.spec.read_text(), {}
    for key, value in values.items():
        cli.use(text)
        cli.set(value if isinstance(value, With) else {key: value})
        result = cli("plan", "--json", "--exit-code", *saved)
        plan = json.loads(result.stdout)
        if result.returncode != (1 if plan.get("refusals") else 3):
            unnoticed[key] = result.stderr or plan
    assert unnoticed == {}
