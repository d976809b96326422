"""Keystone, Nova, Glance and Neutron, as far as making VMs goes."""

import re
from functools import partial
from itertools import count

from tests.platforms.services.loopback import RefusalError, Service

PASSWORD = "dummy-password"
BUILD_S = 90

_VERSIONS = {
    "compute": {"id": "v2.1", "min_version": "2.1", "version": "2.95"},
    "image": {"id": "v2.16"},
    "network": {"id": "v2.0"},
    "identity": {"id": "v3.14"},
}
_PATHS = {
    "compute": "compute/v2.1",
    "image": "image/v2",
    "network": "network/v2.0",
    "identity": "identity/v3",
}
_NAMES = {"images-1": "ubuntu-24.04", "images-2": "debian-13", "networks-1": "private", "networks-2": "other"}
_ROUTES = {
    "token": ("POST", "/identity/v3/auth/tokens"),
    "versions": ("GET", r"/(\w+)(?:/v[0-9.]+)?/?"),
    "list_flavors": ("GET", "/compute/v2.1/flavors/detail"),
    "create_flavor": ("POST", "/compute/v2.1/flavors"),
    "properties": ("GET", "/compute/v2.1/flavors/(.+)/os-extra_specs"),
    "set_properties": ("POST", "/compute/v2.1/flavors/(.+)/os-extra_specs"),
    "list_servers": ("GET", "/compute/v2.1/servers/detail"),
    "create_server": ("POST", "/compute/v2.1/servers"),
    "server": ("GET", "/compute/v2.1/servers/(.+)"),
    "delete_server": ("DELETE", "/compute/v2.1/servers/(.+)"),
    "update_server": ("PUT", "/compute/v2.1/servers/(.+)"),
    "limits": ("GET", "/compute/v2.1/limits"),
    "image": ("GET", "/image/v2/images/(images-[0-9])"),
    "by_name": ("GET", r"/\w+/v[0-9.]+/(images|networks)"),
}


class OpenStack(Service):
    ROUTES = _ROUTES
    THROTTLE = (429, "Too many requests")

    def __init__(self, clock):
        super().__init__(clock)
        self.flavors, self.servers = {}, {}
        self.room = 100
        self.full_zones = set()
        self.quota = {}
        self.most_at_once = 0
        self.lag_s = 0
        self._numbers = count(1)

    def route(self, request):
        for action, (method, pattern) in self.ROUTES.items():
            if method == request.method and (found := re.fullmatch(pattern, request.path)):
                assert action in ("token", "versions") or request.headers["X-Auth-Token"] == "dummy-token"
                return action, partial(getattr(self, action), request, *found.groups())
        raise RefusalError(404, f"{request.path} was not found")

    def success(self, answer):
        return 200 if answer else 204, answer, {"X-Subject-Token": "dummy-token"}

    def failure(self, status, message):
        return status, {"error": {"code": status, "message": message}}, {}

    def versions(self, _, service):
        links = [{"rel": "self", "href": f"{self.url}/{_PATHS[service]}/"}]
        return {"versions": [{**_VERSIONS[service], "status": "CURRENT", "links": links}]}

    def token(self, request):
        if request.body["auth"]["identity"]["password"]["user"]["password"] != PASSWORD:
            raise RefusalError(401, "The request you have made requires authentication.")
        urls = {name: f"{self.url}/{path if name == 'compute' else name}" for name, path in _PATHS.items()}
        catalog = [
            {"type": name, "endpoints": [{"interface": "public", "url": url}]} for name, url in urls.items()
        ]
        scope = {"project": {"id": "project-1", "name": "lab"}, "user": {"id": "user-1"}}
        return {
            "token": {
                "methods": ["password"],
                "expires_at": "2999-01-01T00:00:00Z",
                "catalog": catalog,
                **scope,
            }
        }

    def by_name(self, request, kind):
        name = request.query.get("name")
        return {
            kind: [
                {"id": key, "name": name} for key in _NAMES if key.startswith(kind) and _NAMES[key] == name
            ]
        }

    def image(self, _, image):
        return {"id": image, "name": _NAMES[image]}

    def limits(self, _):
        used = {"totalInstancesUsed": len(self.servers), "totalCoresUsed": 0, "totalRAMUsed": 0}
        most = dict.fromkeys(("maxTotalInstances", "maxTotalCores", "maxTotalRAMSize"), -1)
        return {"limits": {"rate": [], "absolute": used | most | self.quota}}

    def update_server(self, request, server_id):
        self.servers[server_id] |= request.body["server"]
        return self.server(request, server_id)

    def _page(self, request, key, items):
        ids = [each["id"] for each in items]
        start = ids.index(request.query["marker"]) + 1 if "marker" in request.query else 0
        page = items[start : start + 2]
        if len(items) <= start + 2:
            return {key: page}
        name = f"&name={request.query['name']}" if "name" in request.query else ""
        return {
            key: page,
            f"{key}_links": [
                {"rel": "next", "href": f"{self.url}{request.path}?marker={page[-1]['id']}{name}"}
            ],
        }

    def list_flavors(self, request):
        return self._page(request, "flavors", list(self.flavors.values()))

    def add_flavor(self, name, **fields):
        if any(each["name"] == name for each in self.flavors.values()):
            raise RefusalError(409, "Flavor with that name already exists.")
        flavor = {
            "extra_specs": {},
            "vcpus": 4,
            "ram": 4096,
            "disk": 40,
            **fields,
            "id": f"flavor-{next(self._numbers)}",
            "name": name,
        }
        return self.flavors.setdefault(flavor["id"], flavor)

    def create_flavor(self, request):
        return {"flavor": self.add_flavor(**request.body["flavor"])}

    def properties(self, _, flavor):
        return {"extra_specs": self.flavors[flavor]["extra_specs"]}

    def set_properties(self, request, flavor):
        self.flavors[flavor]["extra_specs"] |= request.body["extra_specs"]
        return request.body

    def server(self, _, server_id):
        if not (server := self.servers.get(server_id)):
            raise RefusalError(404, "Instance could not be found.")
        shown = {key: server[key] for key in ("id", "name", "metadata")}
        shown["flavor"] = {"original_name": self.flavors[server["flavorRef"]]["name"]}
        networks = [{"uuid": "networks-1"}] if server["networks"] == "auto" else server["networks"]
        shown |= {
            "image": {"id": server["imageRef"]},
            "key_name": server.get("key_name"),
            "security_groups": server.get("security_groups", [{"name": "default"}]),
            "addresses": self._addresses(server, networks),
            "OS-EXT-AZ:availability_zone": server.get("availability_zone", "nova"),
            "OS-SRV-USG:launched_at": server.get("launched_at"),
        }
        if self.clock() < server["made_at"] + BUILD_S:
            return {"server": {**shown, "status": "BUILD"}}
        state = (
            {"status": "ACTIVE"}
            if server["fits"]
            else {"status": "ERROR", "fault": {"message": "No valid host was found"}}
        )
        return {"server": shown | state}

    def _addresses(self, _, networks):
        return {_NAMES[each["uuid"]]: [] for each in networks}

    def list_servers(self, request):
        listed = [key for key, each in self.servers.items() if self.clock() >= each["made_at"] + self.lag_s]
        found = [self.server(request, key)["server"] for key in listed]
        return self._page(
            request,
            "servers",
            [each for each in found if re.search(request.query.get("name", ""), each["name"])],
        )

    def create_server(self, request):
        server, server_id = request.body["server"], f"server-{next(self._numbers)}"
        properties = dict(self.flavors[server["flavorRef"]]["extra_specs"])
        fits = len(self.servers) < self.room and server.get("availability_zone") not in self.full_zones
        self.servers[server_id] = {
            **server,
            "id": server_id,
            "made_at": self.clock(),
            "fits": fits,
            "properties": properties,
        }
        building = sum(self.clock() < each["made_at"] + BUILD_S for each in self.servers.values())
        self.most_at_once = max(self.most_at_once, building)
        return {"server": {"id": server_id}}

    def delete_server(self, request, server_id):
        self.server(request, server_id)
        del self.servers[server_id]
