"""Reading a TKE cluster's node pools and other workers as a spec."""

from gpuyard.catalog.machines import gpu_machines
from gpuyard.common.errors import NotFoundError
from gpuyard.common.json_types import Json
from gpuyard.platforms.differences import Settings
from gpuyard.platforms.importing import Draft, Found, draft, plain_name
from gpuyard.platforms.interface import PlanRequest
from gpuyard.platforms.pools import required
from gpuyard.platforms.tke.node_pools import is_scaling
from gpuyard.platforms.tke.requests import MACHINE_LABEL
from gpuyard.platforms.tke.service import Service, labels_of
from gpuyard.platforms.tke.settings import launch_settings, tags_of, taints_in, users_labels


def read_tke(request: PlanRequest) -> Draft:
    tke = required(request.spec.tke)
    service = Service(tke, request.retries)
    if not (cluster := service.cluster()):
        raise NotFoundError(f"{tke.region} has no cluster {tke.cluster}; check both")
    workers = {key: each for key, each in service.workers().items() if not each.get("NodePoolId")}
    found = [_node_pool(service, each) for each in service.node_pools()]
    found += [_instance(live, workers[key]) for key, live in service.machines(list(workers)).items()]
    name = plain_name(cluster.get("ClusterName") or cluster["ClusterId"])
    return draft("tke", name, tke.model_dump(exclude_unset=True), found, "_")


def _node_keys(settings: Json, machine: object) -> Settings:
    keys: Settings = {"labels": users_labels(settings), "taints": taints_in(settings)}
    if not (listed := next((each for each in gpu_machines("tencent") if each.name == machine), None)):
        return keys
    args = settings.get("GPUArgs") or {}
    driver, cuda, cudnn, custom = (args.get(key) or {} for key in ("Driver", "CUDA", "CUDNN", "CustomDriver"))
    return keys | {
        "gpu": listed.gpu,
        "gpus_per_node": listed.count,
        "driver.version": driver.get("Version"),
        "driver.cuda": cuda.get("Version"),
        "driver.cudnn": cudnn.get("Version"),
        "driver.url": custom.get("Address"),
        "driver.source": None if driver.get("Version") or custom.get("Address") else "image",
        "tke.cuda_file": cuda.get("Name"),
        "tke.cudnn_file": cudnn.get("Name"),
        "mig.profiles": args.get("MIGEnable") and ["7x1g.5gb"],
    }


def _split(launch: Json, vpc: str, subnets: dict[str, str]) -> tuple[Settings, Settings]:
    """Return the keys of a pool of new machines, and those of [tke]."""
    keys = launch_settings(launch)
    shared = {key: keys.pop(f"tke.{key}") for key in ("security_groups", "key_pair")}
    return keys, shared | {"vpc": vpc} | {f"subnets.{zone}": subnet for zone, subnet in subnets.items()}


def _node_pool(service: Service, live: Json) -> Found:
    launch, group = service.scaling_of(live)
    subnets = service.call("DescribeSubnets", SubnetIds=group["SubnetIdSet"])["SubnetSet"]
    zones = {each["Zone"]: each["SubnetId"] for each in subnets}
    keys, shared = _split(launch, group["VpcId"], zones)
    nodes, most = (
        (live["MinNodesNum"], live["MaxNodesNum"]) if is_scaling(live) else (live["DesiredNodesNum"], None)
    )
    keys |= {"nodes": nodes, "max_nodes": most, "zones": list(zones), "image": live.get("NodePoolOs")}
    return Found(
        live["NodePoolId"], live["Name"], tags_of(live), keys | _node_keys(live, keys["machine"]), shared
    )


def _instance(live: Json, worker: Json) -> Found:
    settings, zone = worker.get("InstanceAdvancedSettings") or {}, live["Placement"]["Zone"]
    about = live["InstanceId"], live["InstanceName"], tags_of(settings)
    node_keys = _node_keys(settings, live["InstanceType"])
    if MACHINE_LABEL not in labels_of(settings):
        # As an existing instance, it can leave the cluster, and is never deleted. `draft` lists the ids.
        return Found(*about, node_keys | {"tke.existing": [""]}, is_machine=True)
    network = live["VirtualPrivateCloud"]
    keys, shared = _split(live, network["VpcId"], {zone: network["SubnetId"]})
    return Found(*about, keys | node_keys | {"tke.mode": "instances"}, shared, zone, is_machine=True)
