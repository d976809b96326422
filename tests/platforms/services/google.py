"""GKE and Compute Engine. Requests are parsed by the SDKs' own types, which refuse unknown fields."""

import json
import re
from functools import partial
from itertools import count, islice

from google.cloud import compute_v1, container_v1

from tests.platforms.services.loopback import RefusalError, Service

OPERATION_S = 240

_ROOT = "https://www.googleapis.com/compute/v1"
_PROJECT = f"{_ROOT}/projects/example-project"
_CLUSTER = "/v1/projects/example-project/locations/us-central1/clusters/lab"
_POOL = rf"{_CLUSTER}/nodePools/([-\w]+)"
_ZONE = r"/compute/v1/projects/example-project/zones/([-\w]+)"
_ROUTES = {
    "cluster": ("GET", _CLUSTER),
    "create_pool": ("POST", f"{_CLUSTER}/nodePools"),
    "pool": ("GET", _POOL),
    "update_pool": ("PUT", _POOL),
    "delete_pool": ("DELETE", _POOL),
    "set_size": ("POST", f"{_POOL}:setSize"),
    "set_autoscaling": ("POST", f"{_POOL}:setAutoscaling"),
    "pool_operation": ("GET", r"/v1/projects/example-project/locations/us-central1/operations/([-\w]+)"),
    "group": ("GET", rf"{_ZONE}/instanceGroupManagers/([-\w]+)"),
    "list_instances": ("GET", "/compute/v1/projects/example-project/aggregated/instances"),
    "insert": ("POST", f"{_ZONE}/instances"),
    "instance": ("GET", rf"{_ZONE}/instances/([-\w]+)"),
    "delete_instance": ("DELETE", rf"{_ZONE}/instances/([-\w]+)"),
    "start": ("POST", rf"{_ZONE}/instances/([-\w]+)/start"),
    "add_address": ("POST", rf"{_ZONE}/instances/([-\w]+)/addAccessConfig"),
    "delete_address": ("POST", rf"{_ZONE}/instances/([-\w]+)/deleteAccessConfig"),
    "disk": ("GET", rf"{_ZONE}/disks/([-\w]+)"),
    "resize_disk": ("POST", rf"{_ZONE}/disks/([-\w]+)/resize"),
    "image": ("GET", r"/compute/v1/projects/[-\w]+/global/images/([-\w]+)"),
    "machine_type": ("GET", rf"{_ZONE}/machineTypes/([-\w]+)"),
    "reservation": ("GET", rf"{_ZONE}/reservations/([-\w]+)"),
    "region": ("GET", r"/compute/v1/projects/example-project/regions/([-\w]+)"),
    "project": ("GET", "/compute/v1/projects/example-project"),
    "group_members": ("POST", rf"{_ZONE}/instanceGroupManagers/([-\w]+)/listManagedInstances"),
    "delete_members": ("POST", rf"{_ZONE}/instanceGroupManagers/([-\w]+)/deleteInstances"),
    "zone_operation": ("GET", rf"{_ZONE}/operations/([-\w]+)"),
}
_NO_STOCK = {"errors": [{"code": "ZONE_RESOURCE_POOL_EXHAUSTED", "message": "no stock"}]}


def parsed(kind, body):
    return json.loads(kind.to_json(kind.from_json(json.dumps(body)), use_integers_for_enums=False))


class Google(Service):
    ROUTES = _ROUTES
    THROTTLE = (429, "Quota exceeded for quota metric 'Requests'")

    def __init__(self, clock):
        super().__init__(clock)
        self.pools, self.sizes, self.instances = {}, {}, {}
        self.out_of_stock = set()
        self.disks, self.reservations, self.quotas = {}, {}, {}
        self.machine_types = {}
        """The GPUs of a type, or None if there is no such type, by its name or by zone and name."""
        self.deleted_nodes = []
        self.forbidden = set()
        self._operations, self._by_request_id = {}, {}
        self._busy_until = 0
        self._numbers = count(1)

    def route(self, request):
        assert request.headers["Authorization"].startswith("Bearer ")
        for action, (method, pattern) in self.ROUTES.items():
            if method == request.method and (found := re.fullmatch(pattern, request.path)):
                if action in self.forbidden:
                    raise RefusalError(403, "Required permission is missing")
                return action, partial(getattr(self, action), request, *found.groups())
        raise RefusalError(404, f"{request.path} was not found")

    def failure(self, status, message):
        return status, {"error": {"code": status, "message": message}}, {}

    def _operation(self, error=None):
        name = f"operation-{next(self._numbers)}"
        self._operations[name] = (self.clock() + OPERATION_S, error)
        return {"name": name, "status": "RUNNING"}

    def pool_operation(self, _, name):
        ends, error = self._operations[name]
        if self.clock() < ends:
            return {"name": name, "status": "RUNNING"}
        return {"name": name, "status": "DONE", **({"error": error} if error else {})}

    def _no_stock(self, name, zones):
        if empty := next((each for each in (*zones, name) if each in self.out_of_stock), None):
            return f"GCE_STOCKOUT: The zone 'projects/example-project/zones/{empty}' has too few resources"
        return None

    def zone_operation(self, request, _, name):
        return self.pool_operation(request, name)

    def _begin(self, error=None):
        if self.clock() < self._busy_until:
            raise RefusalError(400, "Cluster is running incompatible operation operation-0.")
        self._busy_until = self.clock() + OPERATION_S
        return self._operation(error)

    def pool(self, _, name):
        if name not in self.pools:
            raise RefusalError(404, "no such node pool")
        pool = dict(self.pools[name])
        status = "PROVISIONING" if self.clock() < pool.pop("ready_at") else "RUNNING"
        if (failure := pool.pop("failure", None) or self._no_stock(name, ())) and status == "RUNNING":
            status, pool["conditions"] = "ERROR", [{"message": failure}]
        urls = [f"{_PROJECT}/zones/{zone}/instanceGroupManagers/{name}" for zone in pool["locations"]]
        return {**pool, "status": status, "instanceGroupUrls": urls}

    def cluster(self, request):
        return {"name": "lab", "nodePools": [self.pool(request, name) for name in self.pools]}

    def create_pool(self, request):
        return self._add_pool(parsed(container_v1.CreateNodePoolRequest, request.body)["nodePool"])

    def _add_pool(self, pool):
        name, config = pool["name"], pool["config"]
        if name in self.pools:
            raise RefusalError(409, "Already exists")
        failure = self._no_stock(name, pool["locations"] if pool["initialNodeCount"] else ())
        operation = self._begin(failure and {"code": 8, "message": failure})
        config |= {
            "imageType": config["imageType"] or "COS_CONTAINERD",
            "diskSizeGb": config["diskSizeGb"] or 100,
            "serviceAccount": config["serviceAccount"] or "default",
        }
        if config["accelerators"] and any(not each["config"]["accelerators"] for each in self.pools.values()):
            config["taints"].append({"key": "nvidia.com/gpu", "value": "present", "effect": "NO_SCHEDULE"})
        self.pools[name] = {**pool, "failure": failure, "ready_at": self.clock() + OPERATION_S}
        self.sizes[name] = dict.fromkeys(pool["locations"], pool["initialNodeCount"])
        return operation

    def update_pool(self, request, name):
        update, operation = parsed(container_v1.UpdateNodePoolRequest, request.body), self._begin()
        self.pools[name]["config"] |= update.get("labels", {}) | update.get("taints", {})
        if update["accelerators"]:
            self.pools[name]["config"]["accelerators"] = update["accelerators"]
        if zones := update["locations"]:
            sizes, self.pools[name]["locations"] = self.sizes[name], zones
            self.sizes[name] = {zone: sizes.get(zone, max(sizes.values())) for zone in zones}
        return operation

    def set_size(self, request, name):
        operation = self._begin()
        self.sizes[name] = dict.fromkeys(
            self.sizes[name], parsed(container_v1.SetNodePoolSizeRequest, request.body)["nodeCount"]
        )
        return operation

    def set_autoscaling(self, request, name):
        operation = self._begin()
        self.pools[name]["autoscaling"] = parsed(container_v1.SetNodePoolAutoscalingRequest, request.body)[
            "autoscaling"
        ]
        return operation

    def delete_pool(self, request, name):
        self.pool(request, name)
        operation = self._begin()
        del self.pools[name], self.sizes[name]
        return operation

    def group(self, _, zone, name):
        return {"name": name, "targetSize": self.sizes[name][zone]}

    def nodes_of(self, name, zone):
        names = (f"gke-{name}-{zone[-1]}{number}" for number in count(1))
        return list(
            islice((each for each in names if each not in self.deleted_nodes), self.sizes[name][zone])
        )

    def group_members(self, _, zone, name):
        urls = (f"{_PROJECT}/zones/{zone}/instances/{each}" for each in self.nodes_of(name, zone))
        return {"managedInstances": [{"instance": url, "currentAction": "NONE"} for url in urls]}

    def delete_members(self, request, zone, name):
        for url in parsed(compute_v1.InstanceGroupManagersDeleteInstancesRequest, request.body)["instances"]:
            node = url.rpartition("/")[2]
            assert node in self.nodes_of(name, zone)
            self.deleted_nodes.append(node)
            self.sizes[name][zone] -= 1
        return self._operation()

    def machine_type(self, _, zone, name):
        cards = self.machine_types.get((zone, name), self.machine_types.get(name, ()))
        if cards is None:
            raise RefusalError(404, "no such machine type")
        return {
            "accelerators": [{"guestAcceleratorCount": cards[0], "guestAcceleratorType": cards[1]}]
            if cards
            else []
        }

    def _quotas(self, is_global):
        return {
            "quotas": [
                {"metric": metric, "limit": limit, "usage": usage}
                for metric, (usage, limit) in self.quotas.items()
                if (metric == "GPUS_ALL_REGIONS") == is_global
            ]
        }

    def region(self, _, name):
        return self._quotas(False)

    def project(self, _):
        return self._quotas(True)

    def reservation(self, _, zone, name):
        if (zone, name) not in self.reservations:
            raise RefusalError(404, "no such reservation")
        used, size = self.reservations[zone, name]
        return {"specificReservation": {"count": str(size), "inUseCount": str(used)}}

    def disk(self, _, zone, name):
        return self.disks[zone, name]

    def resize_disk(self, request, zone, name):
        self.disks[zone, name] |= parsed(compute_v1.DisksResizeRequest, request.body)
        return self._operation()

    def image(self, _, name):
        return {"name": name, "family": name.rpartition("-v")[0]}

    def start(self, _, zone, name):
        if zone in self.out_of_stock:
            return self._operation(_NO_STOCK)
        del self.instances[zone, name]["status"]
        return self._operation()

    def add_address(self, request, zone, name):
        assert request.query["networkInterface"] == "nic0"
        self.instances[zone, name]["networkInterfaces"][0]["accessConfigs"] = [request.body]
        return self._operation()

    def delete_address(self, request, zone, name):
        addresses = self.instances[zone, name]["networkInterfaces"][0]["accessConfigs"]
        assert addresses.pop()["name"] == request.query["accessConfig"]
        return self._operation()

    def instance(self, _, zone, name):
        if (zone, name) not in self.instances:
            raise RefusalError(404, "no such instance")
        found = dict(self.instances[zone, name])
        return {"status": "STAGING" if self.clock() < found.pop("ready_at") else "RUNNING", **found}

    def list_instances(self, request):
        own = list(self.instances)
        start = int(request.query.get("pageToken") or 0)
        items = {
            f"zones/{zone}": {"instances": [self.instance(request, zone, name)]}
            for zone, name in own[start : start + 1]
        }
        return {"items": items, "nextPageToken": str(start + 1) if own[start + 1 :] else ""}

    def insert(self, request, zone):
        body = parsed(compute_v1.Instance, request.body)
        if (request_id := request.query["requestId"]) in self._by_request_id:
            return self._by_request_id[request_id]
        if (zone, body["name"]) in self.instances:
            raise RefusalError(409, f"The resource '{body['name']}' already exists")
        if body["guestAccelerators"] and body["scheduling"]["onHostMaintenance"] != "TERMINATE":
            raise RefusalError(400, "Instances with guest accelerators do not support live migration")
        error = _NO_STOCK if zone in self.out_of_stock else None
        if not error:
            self._make_instance(zone, body)
        return self._by_request_id.setdefault(request_id, self._operation(error))

    def _make_instance(self, zone, body):
        """Google answers with whole URLs, a family's image, and the disk that it made."""

        def url(path):
            return f"{_ROOT if path.startswith('projects/') else _PROJECT}/{path}"

        name, interface, disk = (
            body["name"],
            body["networkInterfaces"][0],
            body["disks"][0].pop("initializeParams"),
        )
        image = re.sub(r"family/(.*)", r"\1-v1", disk["sourceImage"])
        self.disks[zone, name] = {
            "name": name,
            "sourceImage": url(image),
            "sizeGb": disk.get("diskSizeGb", "10"),
        }
        body["disks"][0]["source"] = url(f"zones/{zone}/disks/{name}")
        network = interface.get("network", "global/networks/shared")
        subnetwork = interface.get(
            "subnetwork", f"regions/{zone[:-2]}/subnetworks/{network.rpartition('/')[2]}"
        )
        interface |= {"name": "nic0", "network": url(network), "subnetwork": url(subnetwork)}
        interface["networkIP"] = f"192.0.2.{len(self.instances) + 1}"
        live = {
            "id": str(7000 + next(self._numbers)),
            "zone": url(f"zones/{zone}"),
            "ready_at": self.clock() + OPERATION_S,
        }
        self.instances[zone, name] = body | live

    def delete_instance(self, request, zone, name):
        self.instance(request, zone, name)
        del self.instances[zone, name]
        return self._operation()
