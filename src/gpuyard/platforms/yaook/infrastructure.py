"""What OpenStack's VMs need to be a cluster, and the way to them, through the control plane's floating IP."""

import os
import re
from collections.abc import Iterator, Mapping
from dataclasses import replace
from functools import cached_property, partial
from typing import Any

from gpuyard.common.errors import RefusedError
from gpuyard.common.json_types import Json
from gpuyard.common.text import listed
from gpuyard.platforms.infrastructure import SYSTEM_POOL, Resource, VirtualMachine, with_settings
from gpuyard.platforms.interface import Change, PlanRequest, PlatformPlan
from gpuyard.platforms.pools import POOL_TAG, SPEC_TAG
from gpuyard.platforms.ssh_key import KEY_TAG
from gpuyard.platforms.virtual_machines import VirtualMachines
from gpuyard.platforms.yaook.flavor_changes import GPU_PROPERTY, Flavors
from gpuyard.platforms.yaook.network import Network
from gpuyard.platforms.yaook.offers import Offers
from gpuyard.platforms.yaook.servers import Servers, image_name
from gpuyard.platforms.yaook.service import Service
from gpuyard.spec.schema import Pool

# What cloud-init prints on the console at a VM's first boot.
_HOST_KEYS = re.compile("-----BEGIN SSH HOST KEY KEYS-----(.*?)-----END SSH HOST KEY KEYS-----", re.DOTALL)
_SYSTEM_CPUS, _SYSTEM_MEMORY_MIB, _SYSTEM_DISK_GB = 2, 4096, 40


class OpenStackInfrastructure(VirtualMachines):
    def __init__(self, request: PlanRequest) -> None:
        super().__init__(request)
        self._yaook = self.spec.yaook
        self._vm_pools = [pool for pool in self.spec.pools.values() if not pool.hosts]
        self._has_floating_ip = bool(self._yaook.external_network or not self._yaook.network)

    @cached_property
    def _service(self) -> Service:
        return Service(self._yaook.cloud, self.retries)

    @cached_property
    def _network(self) -> Network:
        return Network(self, self._service)

    @property
    def place(self) -> str:
        variables = (os.environ.get(f"OS_{each}", "") for each in ("CLOUD", "AUTH_URL", "PROJECT_NAME"))
        return self._yaook.cloud or " ".join(variables)

    def _read_servers(self) -> list[Any]:
        return [
            each for each in self._service.servers() if (each.metadata or {}).get(SPEC_TAG) == self.spec.name
        ]

    @cached_property
    def _servers(self) -> list[Any]:
        # The compute hosts' settings need no credentials.
        needs_cloud = any(not pool.hosts for pool in self.request.pools.values()) or (
            self._yaook.cloud and not self.request.selected_pools
        )
        return self._read_servers() if needs_cloud else []

    @property
    def key_tags(self) -> Mapping[str, str | None]:
        return {each.name: each.metadata.get(KEY_TAG) for each in self._servers}

    def _control_plane(self, servers: list[Any]) -> Any:
        # It may have been renamed in a console.
        own = (each for each in servers if each.metadata.get(POOL_TAG) == SYSTEM_POOL)
        return min(own, key=lambda each: each.name != self.control_plane_name, default=None)

    def obstacles(self) -> Iterator[str]:
        if not self.is_own:
            return
        if not (self._vm_pools or self.has_machines):
            yield "a cluster is formed of VMs, and the spec lists only hosts; add a pool that has `nodes`"
            return
        yield from super().obstacles()
        if self._has_floating_ip:
            try:
                self._external_id()
            except RefusedError as error:
                yield str(error)

    def _external_id(self) -> str:
        wanted, networks = self._yaook.external_network, self._network.external_networks()
        found = [each for each in networks if wanted in (None, each.name, each.id)]
        if len(found) == 1:
            return str(found[0].id)
        if not networks:
            raise RefusedError(
                "the cloud has no external network; under [yaook], name a network that you can reach"
            )
        raise RefusedError(
            f"set external_network under [yaook] to {listed((each.name for each in networks), 'or')}"
        )

    def pool_request(self) -> PlanRequest:
        if not self.is_own:
            return self.request
        group = self._own_name("security_group")
        keys: Json = {"security_groups": [*self._yaook.security_groups, group]}
        if not self._yaook.network:
            keys["network"] = self._own_name("network")
        system = None if SYSTEM_POOL in self.spec.pools else self._system_pool()
        return self.with_spec(with_settings(self.spec, system, **keys))

    def _own_name(self, kind: str) -> str:
        return str(live.name) if (live := self._network.find(kind)) else self.name

    def _system_pool(self) -> Pool:
        """Keep the pool as it is, or else take the smallest flavor on which a control plane fits."""
        if live := self._control_plane(self._servers):
            return Pool(nodes=1, machine=live.flavor.original_name, image=image_name(self._service, live))
        fitting = [
            each
            for each in Flavors(self._service).by_name.values()
            if each.vcpus >= _SYSTEM_CPUS
            and each.ram >= _SYSTEM_MEMORY_MIB
            and each.disk >= _SYSTEM_DISK_GB
            and not any(map(GPU_PROPERTY.fullmatch, each.extra_specs or ()))
            and each.name not in {pool.machine for pool in self._vm_pools if pool.gpu}
        ]
        if not fitting:
            raise RefusedError(
                f"no flavor without a GPU has {_SYSTEM_CPUS} CPUs, {_SYSTEM_MEMORY_MIB >> 10} GiB and "
                f"{_SYSTEM_DISK_GB} GiB of disk for the control plane; name one in a pool {SYSTEM_POOL}"
            )
        smallest = min(fitting, key=lambda each: (each.ram, each.vcpus, each.disk, each.name))
        return Pool(nodes=1, machine=smallest.name, image=self._vm_pools[0].image)

    def resources(self) -> list[Resource]:
        if not self.is_own:
            return []
        network = self._network.resources(self._external_id)
        address = self._network.floating_ip(
            self._external_id, lambda: self._control_plane(self._read_servers()).id
        )
        return [
            *self.ssh_key.resources(),
            *(network if not self._yaook.network or self._network.find("network") else ()),
            self._network.security_group(self._yaook.allowed_sources, [22, *self.ports]),
            replace(address, is_wanted=self._has_floating_ip),
        ]

    def removals(self, request: PlanRequest) -> list[Change]:
        nothing = self.spec.model_copy(update={"pools": {}, "imported": {}})
        plan = PlatformPlan()
        Servers(replace(request, spec=nothing), Offers(nothing, ())).add_to(plan)
        own = {each.id for each in self._read_servers()}
        used_by_others = {each.flavor.original_name for each in self._service.servers() if each.id not in own}
        for flavor in Flavors(self._service).by_name.values():
            if flavor.description == self.description and flavor.name not in used_by_others:
                delete = partial(self._service.call, partial(_delete_flavor, flavor.id))
                plan.add(Change(flavor.name, "Delete the flavor", delete, stage="cleanup"))
        return plan.changes

    def host_settings(self, pool: Pool) -> Json:
        # A vGPU needs the guest driver, which cloud-init or the image has brought, and shows its card's ids.
        return super().host_settings(pool) | ({"driver": {"source": "image"}} if pool.use == "vgpu" else {})

    def cluster_address(self) -> str:
        if self._has_floating_ip:
            return str(self._network.find("ip").floating_ip_address)
        return _fixed_address(self._control_plane(self._read_servers()))

    def machines(self) -> list[VirtualMachine]:
        made = []
        for server in (
            each for each in self._read_servers() if each.status == "ACTIVE" and KEY_TAG in each.metadata
        ):
            address, options = _fixed_address(server), {}
            if self._has_floating_ip and server.name == self.control_plane_name:
                address = self.cluster_address()
            elif self._has_floating_ip:
                options["ProxyJump"] = self.control_plane_name
            keys = partial(self._host_keys, server.id)
            made.append(
                VirtualMachine(server.id, server.name, server.metadata[POOL_TAG], address, keys, options)
            )
        return made

    def _host_keys(self, server: str) -> list[str]:
        log = self._service.call(lambda cloud: cloud.compute.get_server_console_output(server))["output"]
        return [line.strip() for block in _HOST_KEYS.findall(log)[-1:] for line in block.splitlines()]


def _fixed_address(server: Any) -> str:
    addresses = (each for found in server.addresses.values() for each in found)
    fixed = [each for each in addresses if each.get("OS-EXT-IPS:type") != "floating"]
    return str(min(fixed, key=lambda each: each["version"])["addr"])


def _delete_flavor(flavor: str, cloud: Any) -> None:
    cloud.compute.delete_flavor(flavor)
