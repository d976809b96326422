"""Reading a GKE cluster's node pools, or a project's instances, as a spec."""

from gpuyard.catalog.machines import gpu_machines
from gpuyard.common.errors import NotFoundError
from gpuyard.common.json_types import Json
from gpuyard.common.labels import POOL_GPU_LABEL, POOL_LABEL
from gpuyard.platforms.differences import Settings
from gpuyard.platforms.google.compute import Compute
from gpuyard.platforms.google.gce import settings as gce_settings
from gpuyard.platforms.google.gke import settings as gke_settings
from gpuyard.platforms.google.gke.cluster import Cluster
from gpuyard.platforms.google.service import Service, last_part
from gpuyard.platforms.importing import Draft, Found, draft
from gpuyard.platforms.interface import PlanRequest
from gpuyard.platforms.pools import SPEC_TAG, required


def _gpu_named(accelerator: str) -> str | None:
    return next((each.gpu for each in gpu_machines("google") if each.accelerator == accelerator), None)


def _guessed_gpu(accelerator: str) -> str:
    return accelerator.removeprefix("nvidia-").removeprefix("tesla-").upper()


def read_gke(request: PlanRequest) -> Draft:
    gke, cluster = required(request.spec.gke), Cluster(request.spec, request.retries)
    if not cluster.read():
        raise NotFoundError(f"there is no cluster {cluster.path}; check its name, project and location")
    # GKE itself makes and deletes the pools that are auto-provisioned.
    pools = [
        each
        for each in cluster.node_pools().values()
        if not each.get("autoscaling", {}).get("autoprovisioned")
    ]
    table = gke.model_dump(exclude_unset=True) | {"cluster": request.spec.name}
    return draft("gke", request.spec.name, table, [_node_pool(cluster, each) for each in pools])


def _node_pool(cluster: Cluster, live: Json) -> Found:
    keys: Settings = gke_settings.fixed_settings(live)
    shared = {"service_account": keys.pop("gke.service_account")}
    if accelerator := str(keys["gpu"] or ""):
        known = _gpu_named(accelerator)
        keys |= {"gpu": known or _guessed_gpu(accelerator), "gke.accelerator": None if known else accelerator}
    nodes, most = gke_settings.bounds_of(live) or (sum(cluster.zone_sizes(live).values()), None)
    taints = [each for each in live["config"]["taints"] if not gke_settings.is_gkes_own(each)]
    labels = gke_settings.labels_of(live)
    if SPEC_TAG in live["config"]["resourceLabels"]:
        labels = {key: value for key, value in labels.items() if key not in (POOL_LABEL, POOL_GPU_LABEL)}
    keys |= {
        "nodes": nodes,
        "max_nodes": most,
        "zones": live["locations"],
        "labels": labels,
        "taints": gke_settings.taint_texts(taints),
        "gke.driver": gke_settings.driver_of(live),
    }
    return Found(live["name"], live["name"], live["config"]["resourceLabels"], keys, shared)


def read_gce(request: PlanRequest) -> Draft:
    name, gce = request.spec.name, required(request.spec.gce)
    compute = Compute(Service(request.retries), gce.project, gce.compute_endpoint)
    found = [
        _instance(compute, each)
        for each in compute.instances()
        if each["labels"].get(SPEC_TAG, name if each["name"].startswith(name) else None) == name
        # An instance group would make its own again.
        if all(item["key"] != "created-by" for item in each.get("metadata", {}).get("items", ()))
    ]
    table = gce.model_dump(exclude_unset=True) | {"zone": found[0].zone if found else None}
    return draft("gce", name, table, found)


def _instance(compute: Compute, live: Json) -> Found:
    keys, disk = gce_settings.fixed_settings(live, compute.project), gce_settings.boot_disk(compute, live)
    shared = {key.removeprefix("gce."): keys.pop(key) for key in list(keys) if key.startswith("gce.")}
    # In a network of automatic subnetworks, each region's has the network's name.
    if shared.get("subnetwork") == shared.get("network"):
        shared["subnetwork"] = None
    listed = next(
        (each for each in gpu_machines("google") if each.name == keys["machine"] and not each.most_cpus), None
    )
    keys |= {"gpu": listed and listed.gpu, "gpus_per_node": listed and listed.count}
    for cards in live["guestAccelerators"][:1]:
        accelerator = last_part(cards["acceleratorType"])
        keys |= {
            "gpu": _gpu_named(accelerator) or _guessed_gpu(accelerator),
            "gpus_per_node": cards["acceleratorCount"],
        }
    keys["image"] = gce_settings.short_name(disk.get("sourceImage", ""), compute.project)
    keys["disk_gb"] = int(disk.get("sizeGb", 0))
    return Found(
        live["id"], live["name"], live["labels"], keys, shared, last_part(live["zone"]), is_machine=True
    )
