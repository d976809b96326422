"""Rendering a pool's instances for Compute Engine's API and for Terraform."""

from collections.abc import Sequence

from gpuyard.common.json_types import Json
from gpuyard.platforms.google.gce.hosts import render_hosts, zones_of
from gpuyard.platforms.google.provisioning import reservation_affinity
from gpuyard.platforms.google.rules import region_of
from gpuyard.platforms.google.service import last_part, resource_path
from gpuyard.platforms.google.supply import machine_type
from gpuyard.platforms.google.terraform import TERRAFORM_NOTE, terraform_block, terraform_file
from gpuyard.platforms.interface import Rendering, ScannedHost, json_file
from gpuyard.platforms.pools import POOL_TAG, machine_for, own_name, owner_labels, required, without_empty
from gpuyard.platforms.ssh_key import KEY_TAG, SshKey
from gpuyard.spec.schema import ClusterSpec, Pool

# An image's own size, often 10 GB, is too small for a driver and CUDA.
_GPU_DISK_GB = 100
# The longest that Google lets a request for a flex-start instance wait.
_FLEX_WAIT_S = 7200
EXTERNAL_ADDRESS = {"name": "External NAT", "type": "ONE_TO_ONE_NAT"}


def instance(spec: ClusterSpec, pool_name: str, name: str, zone: str) -> Json:
    gce, pool = required(spec.gce), spec.pools[pool_name]
    machine = machine_for("google", pool)
    accelerators = []
    # Only N1 types have their GPUs attached; the other types include them.
    if machine and machine.most_cpus:
        kind = f"zones/{zone}/acceleratorTypes/{machine.accelerator}"
        accelerators.append({"acceleratorType": kind, "acceleratorCount": machine.count})
    disk = without_empty(
        sourceImage=resource_path(required(pool.image), "global/images"),
        diskSizeGb=pool.disk_gb or (pool.gpu and _GPU_DISK_GB),
    )
    interface = without_empty(
        network=(not gce.subnetwork or "network" in gce.model_fields_set)
        and resource_path(gce.network, "global/networks"),
        subnetwork=gce.subnetwork and resource_path(gce.subnetwork, f"regions/{region_of(zone)}/subnetworks"),
        accessConfigs=gce.public_ip and [EXTERNAL_ADDRESS],
    )
    account = {"email": gce.service_account, "scopes": ["https://www.googleapis.com/auth/cloud-platform"]}
    return without_empty(
        name=name,
        machineType=f"zones/{zone}/machineTypes/{machine_type(pool)}",
        guestAccelerators=accelerators,
        disks=[{"boot": True, "autoDelete": True, "initializeParams": disk}],
        networkInterfaces=[interface],
        scheduling=_scheduling(pool),
        reservationAffinity=reservation_affinity(pool),
        params=pool.flex_start_hours and {"requestValidForDuration": {"seconds": _FLEX_WAIT_S}},
        serviceAccounts=gce.service_account and [account],
        labels=owner_labels(spec, pool_name),
    )


def in_cluster(body: Json, spec: ClusterSpec, key: SshKey) -> Json:
    """Add what an instance needs to be a node: the firewall's tag, the login, and its host keys on show."""
    metadata = {"ssh-keys": f"{key.user}:{key.public} gpuyard", "enable-guest-attributes": "TRUE"}
    return body | {
        "tags": {"items": [own_name(spec)]},
        "labels": body["labels"] | {KEY_TAG: key.tag},
        "metadata": {"items": [{"key": name, "value": value} for name, value in metadata.items()]},
    }


def _scheduling(pool: Pool) -> Json:
    machine, model = machine_for("google", pool), {}
    if pool.spot:
        model = {"provisioningModel": "SPOT"}
    elif pool.flex_start_hours:
        model = {"provisioningModel": "FLEX_START", "instanceTerminationAction": "DELETE"}
    elif pool.reservation and machine and not machine.is_on_demand:
        model = {"provisioningModel": "RESERVATION_BOUND", "instanceTerminationAction": "STOP"}
    return {
        # A machine with a GPU can't be moved while it runs.
        "onHostMaintenance": "TERMINATE" if pool.gpu or model else "MIGRATE",
        "automaticRestart": not (pool.spot or pool.flex_start_hours),
        **model,
        **without_empty(maxRunDuration=pool.flex_start_hours and {"seconds": pool.flex_start_hours * 3600}),
    }


def _resource(spec: ClusterSpec, zone: str, body: Json) -> Json:
    block = terraform_block(body)
    if not spec.pools[body["labels"][POOL_TAG]].disk_gb:
        # The default is for new instances. The provider would replace one whose disk has another size.
        block["lifecycle"] = {"ignore_changes": ["boot_disk[0].initialize_params[0].size"]}
    disk, (interface,) = block.pop("disks")[0]["initialize_params"], block.pop("network_interfaces")
    for accelerator in block.get("guest_accelerator", ()):
        accelerator["type"] = last_part(accelerator["type"])
    if interface.pop("access_configs", None):
        interface["access_config"] = [{}]
    if block["scheduling"].get("provisioning_model") == "SPOT":
        block["scheduling"]["preemptible"] = True
    if affinity := block.get("reservation_affinity"):
        kind = affinity.pop("consume_reservation_type")
        block["reservation_affinity"] = without_empty(type=kind, specific_reservation=affinity)
    block.pop("params", None)
    return block | {
        "project": required(spec.gce).project,
        "zone": zone,
        "machine_type": last_part(block["machine_type"]),
        "boot_disk": {
            "initialize_params": without_empty(image=disk["source_image"], size=disk.get("disk_size_gb"))
        },
        "network_interface": interface,
    }


def render(spec: ClusterSpec, _: Sequence[ScannedHost]) -> Rendering:
    bodies = {
        name: (zone, instance(spec, pool, name, zone))
        for pool in spec.pools
        for name, zone in zones_of(spec, pool).items()
    }
    files = [json_file(f"instance-{name}.json", body) for name, (_, body) in bodies.items()]
    if bodies:
        resources = {name: _resource(spec, *bodies[name]) for name in bodies}
        files.append(terraform_file("google_compute_instance", resources))
    notes = [
        "each instance's file is the body of POST "
        f"/compute/v1/projects/{required(spec.gce).project}/zones/ZONE/instances",
        TERRAFORM_NOTE,
    ]
    hosts = render_hosts(spec)
    return Rendering([*files, *hosts.files], [*notes, *hosts.notes])
