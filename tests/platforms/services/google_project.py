"""An empty Google project: no cluster and no network, until they are made. Things in use can't be deleted."""

import json
import re

from google.cloud import compute_v1, container_v1

from tests.platforms.services import google
from tests.platforms.services.google import Google, parsed
from tests.platforms.services.loopback import RefusalError

_API = "/compute/v1/projects/example-project"
_URL = "https://www.googleapis.com/compute/v1/projects/example-project"
_KINDS = {
    "networks": compute_v1.Network,
    "subnetworks": compute_v1.Subnetwork,
    "routers": compute_v1.Router,
    "firewalls": compute_v1.Firewall,
    "addresses": compute_v1.Address,
    "targetInstances": compute_v1.TargetInstance,
    "forwardingRules": compute_v1.ForwardingRule,
}
_SCOPE = r"(?:global|regions/[-\w]+|zones/[-\w]+)"
_FOLDER = rf"{_SCOPE}/(?:{'|'.join(_KINDS)})"
_CLUSTERS = "/v1/projects/example-project/locations/us-central1/clusters"
_PATH = re.compile(rf"{_SCOPE}/(?:{'|'.join(_KINDS)}|instances)/[-\w]+")


class GoogleProject(Google):
    ROUTES = Google.ROUTES | {
        "create_cluster": ("POST", _CLUSTERS),
        "update_cluster": ("PUT", f"{_CLUSTERS}/lab"),
        "delete_cluster": ("DELETE", f"{_CLUSTERS}/lab"),
        "thing": ("GET", rf"{_API}/({_FOLDER}/[-\w]+)"),
        "list_things": ("GET", f"{_API}/(global/firewalls)"),
        "all_things": ("GET", f"{_API}/aggregated/(routers|subnetworks)"),
        "insert_thing": ("POST", f"{_API}/({_FOLDER})"),
        "patch_thing": ("PATCH", rf"{_API}/({_FOLDER}/[-\w]+)"),
        "delete_thing": ("DELETE", rf"{_API}/({_FOLDER}/[-\w]+)"),
        "other_operation": ("GET", rf"{_API}/(?:global|regions/[-\w]+)/operations/([-\w]+)"),
        "family": ("GET", r"/compute/v1/projects/[-\w]+/global/images/family/([-\w]+)"),
        "guest_attributes": ("GET", rf"{_API}/zones/([-\w]+)/instances/([-\w]+)/getGuestAttributes"),
    }

    def __init__(self, clock):
        super().__init__(clock)
        self.things, self.own_cluster, self.metadata = {}, None, {}
        self.endpoint, self.authority, self.access_token = "192.0.2.200", "Y2E=", "dummy-token"
        self.address = "203.0.113.9"
        self.host_key_of = lambda name: f"ssh-ed25519 AAAA{name.replace('-', '')}"

    def contents(self):
        instances = (f"zones/{zone}/instances/{name}" for zone, name in self.instances)
        return sorted([*self.things, *instances, *self.pools, *["cluster"] * bool(self.own_cluster)])

    def route(self, request):
        if request.path == "/token":
            assert request.body["grant_type"] == "urn:ietf:params:oauth:grant-type:jwt-bearer"
            return "token", lambda: {"access_token": self.access_token, "expires_in": 3600}
        return super().route(request)

    def project(self, request):
        items = [{"key": key, "value": value} for key, value in self.metadata.items()]
        return super().project(request) | {"commonInstanceMetadata": {"items": items}}

    def family(self, _, name):
        if name != "own":
            raise RefusalError(404, "no such family")
        return {"name": "own-v1", "family": name}

    def other_operation(self, request, name):
        return self.pool_operation(request, name)

    def _need(self, body):
        """Check that all that a request refers to exists, and is ready."""
        instances = {f"zones/{zone}/instances/{name}" for zone, name in self.instances}
        for path in set(_PATH.findall(json.dumps(body))) - instances:
            if path not in self.things:
                raise RefusalError(400, f"The resource '{path}' was not found")
            self._check_ready(path)

    def _check_ready(self, path):
        if self.clock() < self.things[path]["ready_at"]:
            raise RefusalError(400, f"The resource '{path}' is not ready")

    def thing(self, _, path):
        if path not in self.things:
            raise RefusalError(404, f"{path} was not found")
        found = {key: value for key, value in self.things[path].items() if key != "ready_at"}
        if path.startswith("global/networks/"):
            subnets = (
                key for key, each in self.things.items() if "/subnetworks/" in key and path in each["network"]
            )
            found["subnetworks"] = [f"{_URL}/{each}" for each in subnets]
        return found

    def list_things(self, request, folder):
        return {"items": [self.thing(request, path) for path in self.things if path.startswith(folder)]}

    def all_things(self, request, kind):
        items = {}
        for path in (each for each in self.things if f"/{kind}/" in each):
            items.setdefault(path.partition(f"/{kind}/")[0], {kind: []})[kind].append(
                self.thing(request, path)
            )
        return {"items": items}

    def add_thing(self, path, ready_at=0, **fields):
        region = {"region": f"{_URL}/{'/'.join(path.split('/')[:2])}"} if path.startswith("regions/") else {}
        self.things[path] = {**fields, **region, "name": path.rpartition("/")[2], "ready_at": ready_at}

    def insert_thing(self, request, folder):
        body = parsed(_KINDS[folder.rpartition("/")[2]], request.body)
        if (request_id := request.query["requestId"]) in self._by_request_id:
            return self._by_request_id[request_id]
        if (path := f"{folder}/{body['name']}") in self.things:
            raise RefusalError(409, f"The resource '{path}' already exists")
        self._need(body)
        if folder.endswith("addresses"):
            body["address"] = self.address
        if "portRange" in body:
            assert body["IPAddress"] == self.address
            body["portRange"] = f"{body['portRange']}-{body['portRange']}"
        self.add_thing(path, self.clock() + google.OPERATION_S, **body)
        return self._by_request_id.setdefault(request_id, self._operation())

    def patch_thing(self, request, path):
        parsed(compute_v1.Firewall, request.body)
        self.things[path] |= {key: value for key, value in request.body.items() if value}
        return self._operation()

    def delete_thing(self, request, path):
        self.thing(request, path)
        self._check_ready(path)
        users = [
            *self.things.values(),
            *self.instances.values(),
            (self.own_cluster or {}).get("networkConfig"),
        ]
        if any(path in _PATH.findall(json.dumps(each)) for each in users):
            raise RefusalError(400, f"The resource '{path}' is already being used")
        del self.things[path]
        return self._operation()

    def insert(self, request, zone):
        self._need(request.body)
        return super().insert(request, zone)

    def guest_attributes(self, request, zone, name):
        live = self.instance(request, zone, name)
        assert request.query["queryPath"] == "hostkeys/"
        assert {"key": "enable-guest-attributes", "value": "TRUE"} in live["metadata"]["items"]
        if not (key := self.host_key_of(name)):
            raise RefusalError(404, "The resource 'hostkeys/' of type 'Guest Attribute' was not found.")
        kind, value = key.split()[:2]
        return {"queryValue": {"items": [{"namespace": "hostkeys", "key": kind, "value": value}]}}

    def cluster(self, request):
        if not self.own_cluster:
            raise RefusalError(404, "no such cluster")
        found = dict(self.own_cluster)
        status = "PROVISIONING" if self.clock() < found.pop("ready_at") else "RUNNING"
        access = {"endpoint": self.endpoint, "masterAuth": {"clusterCaCertificate": self.authority}}
        return found | super().cluster(request) | access | {"status": status}

    def create_cluster(self, request):
        body = parsed(container_v1.CreateClusterRequest, request.body)["cluster"]
        if self.own_cluster:
            raise RefusalError(409, "Already exists")
        body["subnetwork"] = body["subnetwork"] or body["network"]
        body["networkConfig"] |= {
            "network": f"global/networks/{body['network']}",
            "subnetwork": f"regions/us-central1/subnetworks/{body['subnetwork']}",
        }
        self._need(body)
        (pool,) = body.pop("nodePools")
        operation = self._add_pool(pool)
        self.own_cluster = body | {"ready_at": self.clock() + google.OPERATION_S}
        # GKE is known to leave this one behind.
        self.add_thing("global/firewalls/k8s-0123-node-http-hc", network=body["networkConfig"]["network"])
        return operation

    def update_cluster(self, request):
        update, operation = parsed(container_v1.UpdateClusterRequest, request.body)["update"], self._begin()
        self.own_cluster["controlPlaneEndpointsConfig"] = update["desiredControlPlaneEndpointsConfig"]
        return operation

    def delete_cluster(self, request):
        self.cluster(request)
        operation = self._begin()
        self.own_cluster, self.pools, self.sizes = None, {}, {}
        return operation
