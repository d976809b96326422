"""Planning the flavors that the VMs need."""

import re
from collections.abc import Iterator
from functools import partial
from typing import Any

from gpuyard.common.errors import RefusedError
from gpuyard.common.text import nearest
from gpuyard.platforms.differences import differences
from gpuyard.platforms.interface import Change
from gpuyard.platforms.yaook.flavors import Flavor
from gpuyard.platforms.yaook.service import Service

GPU_PROPERTY = re.compile(r"resources\w*:(VGPU|CUSTOM_\w+)|pci_passthrough:alias")


class Flavors:
    def __init__(self, service: Service) -> None:
        self._service = service
        found = service.call(lambda cloud: list(cloud.compute.flavors(get_extra_specs=True)))
        self.by_name: dict[str, Any] = {each.name: each for each in found}
        self._planned: set[str] = set()

    def check_named(self, name: str, needs_gpu: bool) -> None:
        if name not in self.by_name:
            raise RefusedError(f"there is no flavor {name}", nearest(name, self.by_name))
        # A cloud can hide the properties from its tenants.
        properties = self.by_name[name].extra_specs
        if needs_gpu and properties and not any(map(GPU_PROPERTY.fullmatch, properties)):
            raise RefusedError(f"the flavor {name} gives no GPU; name another")

    def changes(self, flavor: Flavor, description: str) -> Iterator[Change]:
        live, properties = self.by_name.get(flavor.name), dict(flavor.properties)
        present = (live.extra_specs or {}) if live else {}
        held = {key: value for key, value in present.items() if GPU_PROPERTY.fullmatch(key)}
        if not held.items() <= properties.items():
            remedy = "set default_vgpu_type under [yaook] to the type that has the class VGPU, or " * any(
                key.endswith(":VGPU") for key in (*held, *properties)
            )
            raise RefusedError(
                f"the flavor {flavor.name} asks for {', '.join(held)}, which the hosts' settings don't "
                f"give; {remedy}delete it"
            )
        # A site that has chosen its own width of address keeps it.
        if "hw:maxphysaddr_mode" in present:
            properties = {
                key: value for key, value in properties.items() if not key.startswith("hw:maxphysaddr")
            }
        if flavor.name in self._planned or not (found := differences(present, properties)):
            return
        self._planned.add(flavor.name)

        def ensure(cloud: Any) -> None:
            sizes = {"vcpus": flavor.cpus, "ram": flavor.memory_gb * 1024, "disk": flavor.disk_gb}
            made = cloud.compute.find_flavor(flavor.name) or cloud.compute.create_flavor(
                name=flavor.name, description=description, **sizes
            )
            cloud.compute.create_flavor_extra_specs(made, properties)
            self.by_name[flavor.name] = made

        title = "Complete the flavor, for the VMs that are made from now on" if live else "Create the flavor"
        yield Change(flavor.name, title, partial(self._service.call, ensure), differences=found)
