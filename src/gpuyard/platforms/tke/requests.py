"""The requests that add machines to a TKE cluster, the same for the SDK and for `tccli`."""

import json
import shlex
from collections.abc import Sequence

from gpuyard.common.errors import RefusedError
from gpuyard.common.json_types import Json
from gpuyard.platforms.capacity import zones_from
from gpuyard.platforms.interface import Rendering, ScannedHost, json_file
from gpuyard.platforms.pools import (
    machine_for,
    machine_names,
    node_bounds,
    node_labels,
    required,
    taints_of,
    without_empty,
)
from gpuyard.platforms.tke.drivers import gpu_args
from gpuyard.spec.schema import ClusterSpec, Pool

SPEC_LABEL = "gpuyard.io/spec"
# It also tells an instance that gpuyard created from one that it only added.
MACHINE_LABEL = "gpuyard.io/machine"

_DISK_GB = 100
# Auto Scaling needs a bid for spot machines. They are billed at the going price, which this never limits.
_SPOT_OPTIONS = {"MarketType": "spot", "SpotOptions": {"MaxPrice": "1000", "SpotInstanceType": "one-time"}}


def instance_type(pool: Pool) -> str:
    return pool.machine or required(machine_for("tencent", pool)).name


def labels(spec: ClusterSpec, name: str) -> list[dict[str, str]]:
    pool = spec.pools[name]
    own = {SPEC_LABEL: spec.name}
    if not pool.tke.existing:
        own[MACHINE_LABEL] = instance_type(pool)
    return label_list(node_labels(name, pool, machine_for("tencent", pool)) | own)


def label_list(values: dict[str, str]) -> list[dict[str, str]]:
    return [{"Name": key, "Value": value} for key, value in values.items()]


def taints(pool: Pool) -> list[dict[str, str]]:
    return [{"Key": each.key, "Value": each.value, "Effect": each.effect} for each in taints_of(pool)]


def bounds(pool: Pool) -> Json:
    nodes, most = node_bounds(pool)
    return {"MinNodesNum": nodes if most > nodes else 0, "MaxNodesNum": most, "EnableAutoscale": most > nodes}


def subnets_of(spec: ClusterSpec, pool: Pool) -> dict[str, str]:
    subnets = required(spec.tke).subnets
    return {zone: subnets[zone] for zone in pool.zones or subnets}


def _login(spec: ClusterSpec) -> dict[str, object]:
    key = required(spec.tke).key_pair
    return {"LoginSettings": {"KeyIds": [key]}} if key else {}


def launch(spec: ClusterSpec, pool: Pool) -> Json:
    return {
        "InstanceType": instance_type(pool),
        "InstanceChargeType": "SPOTPAID" if pool.spot else "POSTPAID_BY_HOUR",
        **without_empty(InstanceMarketOptions=pool.spot and _SPOT_OPTIONS),
        "SystemDisk": {"DiskType": pool.tke.disk_type, "DiskSize": pool.disk_gb or _DISK_GB},
        "SecurityGroupIds": required(spec.tke).security_groups,
        **_login(spec),
    }


def _node_settings(spec: ClusterSpec, name: str) -> dict[str, object]:
    pool = spec.pools[name]
    return without_empty(GPUArgs=gpu_args(pool), Labels=labels(spec, name), Taints=taints(pool))


def create_node_pool(spec: ClusterSpec, name: str) -> dict[str, object]:
    tke, pool = required(spec.tke), spec.pools[name]
    group = {
        "MinSize": bounds(pool)["MinNodesNum"],
        "MaxSize": bounds(pool)["MaxNodesNum"],
        "DesiredCapacity": pool.nodes,
        "VpcId": tke.vpc,
        "SubnetIds": list(subnets_of(spec, pool).values()),
    }
    return {
        "ClusterId": tke.cluster,
        "Name": name,
        "AutoScalingGroupPara": json.dumps(group),
        "LaunchConfigurePara": json.dumps(launch(spec, pool)),
        "InstanceAdvancedSettings": without_empty(GPUArgs=gpu_args(pool)) or {"Unschedulable": 0},
        "EnableAutoscale": bounds(pool)["EnableAutoscale"],
        **without_empty(Labels=labels(spec, name), Taints=taints(pool), NodePoolOs=pool.image),
    }


def create_instance(
    spec: ClusterSpec, name: str, machine: str, zone: str, token: str | None = None
) -> dict[str, object]:
    tke, pool = required(spec.tke), spec.pools[name]
    run = {
        "InstanceName": machine,
        "InstanceCount": 1,
        "Placement": {"Zone": zone},
        "VirtualPrivateCloud": {"VpcId": tke.vpc, "SubnetId": tke.subnets[zone]},
        **launch(spec, pool),
        **without_empty(ImageId=pool.image, ClientToken=token),
    }
    return {
        "ClusterId": tke.cluster,
        "RunInstancePara": json.dumps(run),
        "InstanceAdvancedSettings": _node_settings(spec, name),
    }


def add_instances(spec: ClusterSpec, name: str, instances: Sequence[str]) -> dict[str, object]:
    tke = required(spec.tke)
    return {
        "ClusterId": tke.cluster,
        "InstanceIds": list(instances),
        "InstanceAdvancedSettings": _node_settings(spec, name),
        **_login(spec),
        **without_empty(SecurityGroupIds=tke.security_groups[:1], ImageId=spec.pools[name].image),
    }


def render(spec: ClusterSpec, _: Sequence[ScannedHost]) -> Rendering:
    if not required(spec.tke).cluster:
        raise RefusedError(
            "the requests need a cluster's id; set cluster under [tke], or let `up` make it all"
        )
    result = Rendering()

    def add(action: str, stem: str, request: dict[str, object], warning: str = "") -> None:
        result.files.append(json_file(f"{action}-{stem}.json", request))
        where = ["--region", required(spec.tke).region, "--cli-input-json", f"file://{result.files[-1].name}"]
        result.notes.append(f"{warning}run once: {shlex.join(['tccli', 'tke', action, *where])}")

    for name, pool in spec.pools.items():
        if pool.tke.existing:
            request = add_instances(spec, name, pool.tke.existing)
            add("AddExistedInstances", name, request, "to wipe the instances' system disks and add them, ")
        elif pool.tke.mode == "instances":
            for index, machine in enumerate(machine_names(spec, name)):
                zone = zones_from(list(subnets_of(spec, pool)), index)[0]
                add("CreateClusterInstances", machine, create_instance(spec, name, machine, zone))
        else:
            add("CreateClusterNodePool", name, create_node_pool(spec, name))
    return result
