"""The Neutron network of a cluster's VMs, its security group, and the floating IP that leads in."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import Any

from gpuyard.common.json_types import Json
from gpuyard.platforms.differences import Settings, differences
from gpuyard.platforms.errors import AbsentError, ExistsError, NameTakenError
from gpuyard.platforms.idempotency import create_once
from gpuyard.platforms.infrastructure import Infrastructure, Resource
from gpuyard.platforms.interface import Change
from gpuyard.platforms.pools import required
from gpuyard.platforms.yaook.service import Service

_RANGE = "10.10.0.0/20"


class Network:
    """Each thing is known by its description, since Neutron lets anyone rename it or reuse its name."""

    def __init__(self, owner: Infrastructure, service: Service) -> None:
        self._owner, self._service = owner, service

    def _list(self, kind: str, **query: object) -> list[Any]:
        return self._service.call(lambda cloud: list(getattr(cloud.network, f"{kind}s")(**query)))

    def find(self, kind: str) -> Any:
        """Return the spec's own thing of a kind, such as `router`, as the SDK calls it."""
        # An administrator sees those of all projects.
        project = self._service.call(lambda cloud: cloud.current_project_id)
        found = self._list(kind, project_id=project)
        own = next((each for each in found if each.description == self._owner.description), None)
        if not own and kind != "ip" and any(each.name == self._owner.name for each in found):
            raise NameTakenError(f"a {kind.replace('_', ' ')} of this name", can_import=False)
        return own

    def external_networks(self) -> list[Any]:
        return self._list("network", is_router_external=True)

    def _resource(self, kind: str, fields: Callable[[], Json]) -> Resource:
        name, service, find = self._owner.name, self._service, partial(self.find, kind)

        def create() -> None:
            body = {
                "description": self._owner.description,
                **({} if kind == "ip" else {"name": name}),
                **fields(),
            }
            send = partial(service.call_once, lambda cloud: getattr(cloud.network, f"create_{kind}")(**body))
            create_once(
                service.retries, f"openstack {self._owner.place} {kind} {name}", find, lambda _: send(), False
            )

        def delete(live: Any) -> None:
            service.call(lambda cloud: getattr(cloud.network, f"delete_{kind}")(live.id))

        return Resource("floating IP" if kind == "ip" else kind.replace("_", " "), name, find, create, delete)

    def resources(self, external_id: Callable[[], str]) -> list[Resource]:
        subnet = self._resource(
            "subnet", lambda: {"network_id": self.find("network").id, "ip_version": 4, "cidr": _RANGE}
        )
        router = self._resource("router", lambda: {"external_gateway_info": {"network_id": external_id()}})

        def create_router() -> None:
            router.create()
            self._attach()

        def delete_router(live: Any) -> None:
            for port in self._interfaces(live):
                with suppress(AbsentError):
                    self._service.call(partial(_detach, live.id, port.id))
            router.delete(live)

        def complete_router(live: Any) -> Change | None:
            return None if self._interfaces(live) else Change(router.name, "Attach the router", self._attach)

        return [
            self._resource("network", dict),
            replace(subnet, settings={"range": _RANGE}),
            replace(router, create=create_router, delete=delete_router, update=complete_router),
        ]

    def _interfaces(self, router: Any) -> list[Any]:
        network = self.find("network")
        return self._list("port", device_id=router.id, network_id=network.id) if network else []

    def _attach(self) -> None:
        def attach_if_missing() -> None:
            if not self._interfaces(router := self.find("router")):
                subnet = self.find("subnet").id
                self._service.call_once(
                    lambda cloud: cloud.network.add_interface_to_router(router.id, subnet)
                )

        self._service.retries.call(attach_if_missing)

    def security_group(self, sources: Sequence[str], ports: Sequence[int]) -> Resource:
        """Describe a group that admits its own members, and the sources to these ports."""
        group = self._resource("security_group", dict)
        wanted: dict[str, Json] = {"its members to all": {}} | {
            f"{source} to {port}": {"remote_ip_prefix": source, "protocol": "tcp"}
            | dict.fromkeys(("port_range_min", "port_range_max"), port)
            for source in sources
            for port in ports
        }
        settings: Settings = {"admits": sorted(wanted)}

        def set_rules() -> None:
            live = group.find()
            present = _ingress_rules(live)
            for text in wanted.keys() - present.keys():
                rule = wanted[text] or {"remote_group_id": live.id}
                with suppress(ExistsError):
                    self._service.call(partial(_add_rule, live.id, rule))
            for text in present.keys() - wanted.keys():
                self._service.call(partial(_delete_rule, present[text]))

        def create() -> None:
            group.create()
            set_rules()

        def update(live: Any) -> Change | None:
            found = differences({"admits": sorted(_ingress_rules(live))}, settings)
            return (
                Change(group.name, "Set the security group's rules", set_rules, differences=found)
                if found
                else None
            )

        return replace(group, create=create, update=update, settings=settings)

    def floating_ip(self, external_id: Callable[[], str], server_id: Callable[[], str | None]) -> Resource:
        def port() -> str:
            return str(self._list("port", device_id=required(server_id()))[0].id)

        def move(live: Any) -> None:
            target = port()
            self._service.call(lambda cloud: cloud.network.update_ip(live.id, port_id=target))

        def update(live: Any) -> Change | None:
            title = "Lead the floating IP to the control plane"
            return None if live.port_id else Change(self._owner.name, title, partial(move, live))

        made = self._resource("ip", lambda: {"floating_network_id": external_id(), "port_id": port()})
        return replace(made, update=update, needs_machines=True)


def _ingress_rules(group: Any) -> dict[str, str]:
    """Return the id of each rule by what it admits."""
    found = {}
    for rule in (each for each in group.security_group_rules if each["direction"] == "ingress"):
        members = "its members" if rule.get("remote_group_id") == group.id else rule.get("remote_group_id")
        ports = "-".join(
            map(str, dict.fromkeys(filter(None, (rule["port_range_min"], rule["port_range_max"]))))
        )
        found[f"{members or rule.get('remote_ip_prefix') or '0.0.0.0/0'} to {ports or 'all'}"] = rule["id"]
    return found


def _add_rule(group: str, rule: Json, cloud: Any) -> None:
    cloud.network.create_security_group_rule(
        security_group_id=group, direction="ingress", ether_type="IPv4", **rule
    )


def _delete_rule(rule: str, cloud: Any) -> None:
    cloud.network.delete_security_group_rule(rule)


def _detach(router: str, port: str, cloud: Any) -> None:
    cloud.network.remove_interface_from_router(router, port=port)
