"""An OpenStack project with nothing of its own. Nothing in it is unique by name, and what is in use stays."""

import base64
import json

import yaml

from tests.platforms.services.loopback import RefusalError
from tests.platforms.services.openstack import OpenStack

_KIND = "/network/v2.0/(networks|subnets|routers|floatingips|security-groups|security-group-rules)"


class OpenStackProject(OpenStack):
    ROUTES = {
        "list_things": ("GET", _KIND),
        "thing": ("GET", rf"{_KIND}/([-\w]+)"),
        "create_thing": ("POST", _KIND),
        "update_thing": ("PUT", rf"{_KIND}/([-\w]+)"),
        "delete_thing": ("DELETE", rf"{_KIND}/([-\w]+)"),
        "ports": ("GET", "/network/v2.0/ports"),
        "interface": ("PUT", r"/network/v2.0/routers/([-\w]+)/(add|remove)_router_interface"),
        "console": ("POST", r"/compute/v2.1/servers/([-\w]+)/action"),
        "delete_flavor": ("DELETE", r"/compute/v2.1/flavors/([-\w]+)"),
    } | OpenStack.ROUTES

    def __init__(self, clock):
        super().__init__(clock)
        self.things = {
            "networks-public": {"id": "networks-public", "name": "public", "router:external": True}
        }
        self.interfaces = {}
        self.address = "203.0.113.9"
        self.address_of = lambda server: f"10.10.0.{server['id'].rpartition('-')[2]}"
        self.host_key_of = lambda name: f"ssh-ed25519 AAAA{name.replace('-', '')}"
        self.add_flavor("tiny", vcpus=1, ram=512)
        self.add_flavor("g1", vcpus=2, extra_specs={"pci_passthrough:alias": "t4:1"})
        self.add_flavor("medium")

    def contents(self):
        own = [key.rpartition("-")[0] for key, each in self.things.items() if "project_id" in each]
        flavors = [each["name"] for each in self.flavors.values() if each.get("description")]
        return sorted(
            [
                *own,
                *flavors,
                *["interface"] * len(self.interfaces),
                *(each["name"] for each in self.servers.values()),
            ]
        )

    def _shown(self, kind, thing):
        if kind == "security-groups":
            rules = [each for each in self.things.values() if each.get("security_group_id") == thing["id"]]
            return thing | {"security_group_rules": rules}
        is_loose = (
            kind == "floatingips" and (thing["port_id"] or "").removeprefix("port-") not in self.servers
        )
        return thing | {"port_id": None} if is_loose else thing

    def list_things(self, request, kind):
        found = [
            self._shown(kind, each)
            for key, each in self.things.items()
            if key.rpartition("-")[0] == kind
            and all(str(each.get(name)).lower() == value.lower() for name, value in request.query.items())
        ]
        return {kind.replace("-", "_"): found}

    def thing(self, _, kind, key):
        if key not in self.things:
            raise RefusalError(404, f"{key} could not be found")
        return {_singular(kind): self._shown(kind, self.things[key])}

    def create_thing(self, request, kind):
        body, key = request.body[_singular(kind)], f"{kind}-{next(self._numbers)}"
        assert all(
            each in self.things for name, each in body.items() if name.endswith("_id") and name != "port_id"
        )
        if kind == "floatingips":
            assert self.interfaces, "the external network can't be reached from the VM's"
            body["floating_ip_address"] = self.address
        if kind == "security-group-rules":
            body = dict.fromkeys(("port_range_min", "port_range_max", "remote_ip_prefix")) | body
        self.things[key] = body | {"id": key, "project_id": "project-1"}
        return self.thing(request, kind, key)

    def update_thing(self, request, kind, key):
        self.things[key] |= request.body[_singular(kind)]
        return self.thing(request, kind, key)

    def delete_thing(self, request, kind, key):
        self.thing(request, kind, key)
        rules = [other for other, each in self.things.items() if each.get("security_group_id") == key]
        users = [each for other, each in self.things.items() if other not in (key, *rules)]
        groups = [
            each["name"] for server in self.servers.values() for each in server.get("security_groups", ())
        ]
        is_used = f'"{key}"' in json.dumps([users, self.servers, self.interfaces])
        if is_used or (kind == "security-groups" and self.things[key]["name"] in groups):
            raise RefusalError(409, f"{key} is in use")
        for each in (key, *rules):
            del self.things[each]

    def ports(self, request):
        device = request.query["device_id"]
        return {"ports": [{"id": f"port-{device}"}] * (device in self.servers or device in self.interfaces)}

    def interface(self, request, router, verb):
        if verb == "add":
            assert router not in self.interfaces
            self.interfaces[router] = request.body["subnet_id"]
        else:
            assert request.body == {"port_id": f"port-{router}"}
            del self.interfaces[router]
        return {"id": router}

    def create_server(self, request):
        server = request.body["server"]
        names = {each.get("name") for each in self.things.values()}
        assert {each["name"] for each in server.get("security_groups", ())} <= names
        assert all(each["uuid"] in self.things for each in server["networks"])
        return super().create_server(request)

    def _addresses(self, server, networks):
        fixed = {"addr": self.address_of(server), "version": 4, "OS-EXT-IPS:type": "fixed"}
        return {self.things[each["uuid"]]["name"]: [fixed] for each in networks}

    def cloud_config(self, name):
        (server,) = (each for each in self.servers.values() if each["name"] == name)
        return yaml.safe_load(base64.b64decode(server["user_data"]))

    def console(self, request, server):
        assert "os-getConsoleOutput" in request.body
        key = self.host_key_of(self.servers[server]["name"])
        block = f"-----BEGIN SSH HOST KEY KEYS-----\r\n{key} root@vm\r\n-----END SSH HOST KEY KEYS-----\r\n"
        return {"output": "[    0.000000] Linux version 6.12\r\n" + block * bool(key)}

    def delete_flavor(self, _, flavor):
        del self.flavors[flavor]


def _singular(kind):
    return kind.replace("-", "_")[:-1]
