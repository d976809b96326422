"""What instances need to be a cluster: a network, firewall rules, and one address that leads to two ports."""

import os
import shlex
from collections.abc import Iterator, Mapping
from dataclasses import replace
from functools import cached_property, partial
from shutil import which

from gpuyard.common.json_types import Json
from gpuyard.platforms.differences import Settings, differences
from gpuyard.platforms.google.compute import Compute
from gpuyard.platforms.google.gce.hosts import allowed_zones, tunnel_command
from gpuyard.platforms.google.gce.settings import boot_disk, short_name
from gpuyard.platforms.google.network import Network, check_project
from gpuyard.platforms.google.rules import region_of
from gpuyard.platforms.google.service import KEY_VARIABLE, Service, last_part, resource_path
from gpuyard.platforms.infrastructure import SYSTEM_POOL, Resource, VirtualMachine, with_settings
from gpuyard.platforms.interface import Change, PlanRequest
from gpuyard.platforms.pools import POOL_TAG, SPEC_TAG, required
from gpuyard.platforms.ssh_key import KEY_TAG
from gpuyard.platforms.virtual_machines import VirtualMachines
from gpuyard.spec.schema import Pool

# Identity-Aware Proxy, which admits only those whom the project's IAM allows.
_IAP_RANGE = "35.235.240.0/20"
_SYSTEM_MACHINE, _SYSTEM_DISK_GB = "e2-standard-4", 100


class GceInfrastructure(VirtualMachines):
    def __init__(self, request: PlanRequest) -> None:
        super().__init__(request)
        self._gce = required(self.spec.gce)
        self._is_internal = self._gce.public_ip is False

    @cached_property
    def _compute(self) -> Compute:
        return Compute(Service(self.retries), self._gce.project, self._gce.compute_endpoint)

    @cached_property
    def _network(self) -> Network:
        network = self._gce.network if "network" in self._gce.model_fields_set else None
        return Network(self, self._compute, network, self._gce.subnetwork)

    @property
    def place(self) -> str:
        return self._gce.project

    def _read_instances(self) -> list[Json]:
        return [each for each in self._compute.instances() if each["labels"].get(SPEC_TAG) == self.spec.name]

    @cached_property
    def _instances(self) -> list[Json]:
        return self._read_instances()

    @property
    def key_tags(self) -> Mapping[str, str | None]:
        return {each["name"]: each["labels"].get(KEY_TAG) for each in self._instances}

    def _control_plane(self, instances: list[Json]) -> Json | None:
        return next((each for each in instances if each["name"] == self.control_plane_name), None)

    def missing_programs(self) -> Iterator[str]:
        yield from super().missing_programs()
        if not (self._is_internal or self.spec.ssh.config or which("gcloud")):
            yield "gcloud is not on PATH, and SSH to the VMs needs its tunnel; install Google's CLI"

    def obstacles(self) -> Iterator[str]:
        if self.request.is_whole_cluster:
            check_project(self._compute, self.spec.name)
            yield from self._network.obstacles(self._regions)
            yield from self._login_obstacles()
            yield from self._image_obstacles()
        if self.is_own:
            yield from super().obstacles()
            if (system := self.spec.pools.get(SYSTEM_POOL)) and system.zones[1:]:
                yield f"the cluster's address leads to the pool {SYSTEM_POOL}, so give that one zone"

    def _login_obstacles(self) -> Iterator[str]:
        metadata = required(self._compute.find("Projects")).get("commonInstanceMetadata", {}).get("items", ())
        uses_os_login = any(
            (each["key"], each["value"].lower()) == ("enable-oslogin", "true") for each in metadata
        )
        if uses_os_login and not (self.spec.ssh.user and self.spec.ssh.key):
            yield "the project uses OS Login, which ignores gpuyard's key; name your user and key under [ssh]"

    def _image_obstacles(self) -> Iterator[str]:
        in_use = {each["labels"].get(POOL_TAG) for each in self._instances}
        for image in sorted(
            {required(pool.image) for name, pool in self.spec.pools.items() if name not in in_use}
        ):
            path = self._network.full_path(resource_path(image, "global/images"))
            method, key = ("get_from_family", "family") if "/family/" in path else ("get", "image")
            project = path.partition("projects/")[2].partition("/")[0]
            if not self._compute.read(f"Images.{method}", project=project, **{key: last_part(path)}):
                yield f"there is no image {image}; see `gcloud compute images list`"

    @property
    def _regions(self) -> list[str]:
        zones = (zone for pool in self.spec.pools for zone in allowed_zones(self.spec, pool))
        return sorted(
            {*map(region_of, zones), *[region_of(self._gce.zone)] * (SYSTEM_POOL not in self.spec.pools)}
        )

    def pool_request(self) -> PlanRequest:
        if not self.is_own:
            return self.request
        image, zones = next(iter(self.spec.pools.values())).image, [self._gce.zone]
        # It keeps its image and zone when the other pools change theirs.
        if live := self._control_plane(self._instances):
            image = short_name(boot_disk(self._compute, live).get("sourceImage", ""), self.place) or image
            zones = [last_part(live["zone"])]
        system = Pool(machine=_SYSTEM_MACHINE, nodes=1, image=image, zones=zones, disk_gb=_SYSTEM_DISK_GB)
        names = {"network": self.name, "subnetwork": self.name} if self._network.is_own else {}
        return self.with_spec(with_settings(self.spec, system, **names))

    def resources(self) -> list[Resource]:
        if not self.is_own:
            return []
        network = self._network.resources(self._regions, needs_nat=not self._gce.public_ip)
        firewall = [] if self._network.is_shared else self._firewall()
        return [*self.ssh_key.resources(), *network, *firewall, *self._forwarding()]

    def _firewall(self) -> list[Resource]:
        tags, ports = [self.name], list(map(str, self.ports))
        rules: dict[str, Json] = {
            "internal": {"sourceTags": tags, "allowed": [{"IPProtocol": "all"}]},
            "ssh": {"sourceRanges": [_IAP_RANGE], "allowed": [{"IPProtocol": "tcp", "ports": ["22"]}]},
            "api": {
                "sourceRanges": self._gce.allowed_sources,
                "allowed": [{"IPProtocol": "tcp", "ports": ports}],
            },
        }
        if self._is_internal:
            rules["ssh"]["sourceRanges"] += ["10.0.0.0/8", "172.16.0.0/12", "192.168.0.0/16"]
        return [
            self._rule(f"{self.name}-{suffix}", rule | {"targetTags": tags}) for suffix, rule in rules.items()
        ]

    def _rule(self, name: str, rule: Json) -> Resource:
        def update(live: Json) -> Change | None:
            if not (found := differences(_rule_settings(live), _rule_settings(rule))):
                return None
            body = self._compute.message("Firewall", rule)
            begin = partial(
                self._compute.begin, name, "Firewalls.patch", firewall=name, firewall_resource=body
            )
            return Change(name, "Change the firewall rule", lambda: begin()(), differences=found)

        made = self._network.resource(
            "firewall", name, lambda: {"network": self._network.path(self._regions[0])} | rule
        )
        return replace(made, kind="firewall rule", settings=_rule_settings(rule), update=update)

    def _forwarding(self) -> list[Resource]:
        """Lead the API's and the queue's port to the control plane, which like the others has no address."""
        zone = allowed_zones(self.pool_request().spec, SYSTEM_POOL)[0]
        region, name = region_of(zone), self.name
        instance = {"instance": f"zones/{zone}/instances/{self.control_plane_name}"}

        def rule(port: int) -> Json:
            return {
                "IPAddress": self.cluster_address(),
                "IPProtocol": "TCP",
                "portRange": str(port),
                "target": self._network.full_path(f"zones/{zone}/targetInstances/{name}"),
                "loadBalancingScheme": "EXTERNAL",
            }

        made = [
            self._network.resource("address", name, dict, region=region),
            self._network.resource("target instance", name, lambda: instance, zone=zone),
        ]
        for suffix, port in zip(("api", "queue"), self.ports, strict=True):
            one = self._network.resource(
                "forwarding rule", f"{name}-{suffix}", partial(rule, port), region=region
            )
            made.append(replace(one, settings={"port": port}, update=partial(_move_port, one, port)))
        return [replace(each, needs_machines=True, is_wanted=not self._is_internal) for each in made]

    def cluster_address(self) -> str:
        live = required(self._control_plane(self._read_instances()))
        if self._is_internal:
            return str(live["networkInterfaces"][0]["networkIP"])
        region = region_of(last_part(live["zone"]))
        return str(required(self._compute.find("Addresses", region=region, address=self.name))["address"])

    def machines(self) -> list[VirtualMachine]:
        instances = self._read_instances()
        return [
            self._machine(each)
            for each in instances
            if each["status"] == "RUNNING" and KEY_TAG in each["labels"]
        ]

    def _machine(self, live: Json) -> VirtualMachine:
        name, zone = live["name"], last_part(live["zone"])

        def host_keys() -> list[str]:
            found = self._compute.read(
                "Instances.get_guest_attributes", zone=zone, instance=name, query_path="hostkeys/"
            )
            return [
                f"{each['key']} {each['value']}"
                for each in (found or {}).get("queryValue", {}).get("items", ())
            ]

        tunnel = tunnel_command(self.place, name, zone)
        # gcloud has a login of its own, and does not look at the SDKs' variable.
        if key := os.environ.get(KEY_VARIABLE):
            setting = shlex.quote(f"CLOUDSDK_AUTH_CREDENTIAL_FILE_OVERRIDE={os.path.abspath(key)}")
            tunnel = f"env {setting.replace('%', '%%')} {tunnel}"
        options = {} if self._is_internal or self.spec.ssh.config else {"ProxyCommand": tunnel}
        address = live["networkInterfaces"][0]["networkIP"]
        return VirtualMachine(
            f"gce-{live['id']}", name, live["labels"][POOL_TAG], address, host_keys, options
        )


def _rule_settings(rule: Json) -> Settings:
    return {
        "from": sorted([*rule.get("sourceRanges", ()), *rule.get("sourceTags", ())]),
        "ports": [port for each in rule["allowed"] for port in each.get("ports") or ["all"]],
    }


def _move_port(rule: Resource, port: int, live: Json) -> Change | None:
    if not (found := differences({"port": int(live["portRange"].partition("-")[0])}, {"port": port})):
        return None
    return Change(
        rule.name, "Make the forwarding rule anew", partial(rule.delete, live), rule.create, differences=found
    )
