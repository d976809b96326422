"""What a cloud does for its cluster: it brings and takes nodes, disks and load balancers.

The lab has no kube-proxy, so this also leads Services' addresses to their pods. It runs in the lab's network.
"""

import socket
import socketserver
import subprocess
import threading
import traceback
from contextlib import suppress

from lightkube import ApiError
from lightkube.resources.core_v1 import Node, PersistentVolume, PersistentVolumeClaim, Pod, Service
from lightkube.types import PatchType

from gpuyard.kube.client import open_client

ADDRESS = "10.77.0.1"
PROVISIONER = "disks.example.com"

_NAMESPACE = "gpuyard"
_FINALIZER = "service.kubernetes.io/load-balancer-cleanup"


class CloudController:
    def __init__(self, lab, folder, wanted_nodes):
        """`wanted_nodes` gives, for each machine that the cloud has now, its labels, taints and GPUs."""
        self._lab, self._folder, self._wanted_nodes = lab, folder, wanted_nodes
        self._client = open_client(lab.state / "kubeconfig")
        self.disks, self.balancers, self.crashes = set(), set(), []
        self._relays, self._booted, self._targets = {}, set(), {}
        self._stop = threading.Event()
        self._thread = threading.Thread(target=self._run)
        self._thread.start()

    def close(self):
        self._stop.set()
        self._thread.join()
        for relay in self._relays.values():
            relay.shutdown()
            relay.server_close()

    def _run(self):
        while not self._stop.wait(0.5):
            for step in (self._nodes, self._disks, self._services):
                try:
                    step()
                except ApiError:
                    continue
                except Exception:
                    self.crashes.append(traceback.format_exc())

    def _list(self, kind, **selection):
        return [each.to_dict() for each in self._client.list(kind, **selection)]

    def _patch(self, kind, name, patch, **place):
        self._client.patch(kind, name, patch, patch_type=PatchType.MERGE, **place)

    def _nodes(self):
        wanted, present = self._wanted_nodes(), {each["metadata"]["name"]: each for each in self._list(Node)}
        # A kubelet registers only when it starts.
        for name in present.keys() - wanted.keys():
            self._booted.discard(name)
            for pod in self._list(Pod, namespace="*", fields={"spec.nodeName": name}):
                self._client.delete(
                    Pod, pod["metadata"]["name"], namespace=pod["metadata"]["namespace"], grace_period=0
                )
            self._client.delete(Node, name)
        for name, (labels, taints, gpus) in wanted.items():
            if name not in present and name not in self._booted:
                self._booted.add(name)
                # A kubelet that remembers an earlier test's device plugin would set the GPUs to 0.
                self._lab.on_node(name, "rm -f /var/lib/kubelet/device-plugins/kubelet_internal_checkpoint")
                self._lab.restart_kubelet(name)
            elif (node := present.get(name)) and not labels.items() <= node["metadata"]["labels"].items():
                if gpus:
                    self._patch(Node.Status, name, {"status": {"capacity": {"nvidia.com/gpu": str(gpus)}}})
                metadata = {
                    "labels": labels,
                    "resourceVersion": self._client.get(Node, name).metadata.resourceVersion,
                }
                taints = [*node["spec"].get("taints", ()), *taints]
                self._patch(Node, name, {"metadata": metadata, "spec": {"taints": taints}})

    def _disks(self):
        for claim in self._list(PersistentVolumeClaim, namespace=_NAMESPACE):
            name, spec = f"pvc-{claim['metadata']['uid']}", claim["spec"]
            if (
                name in self.disks
                or "deletionTimestamp" in claim["metadata"]
                or not spec.get("storageClassName")
            ):
                continue
            (self._folder / name).mkdir(exist_ok=True)
            (self._folder / name).chmod(0o777)
            volume = {
                "accessModes": spec["accessModes"],
                "capacity": spec["resources"]["requests"],
                "storageClassName": spec["storageClassName"],
                "persistentVolumeReclaimPolicy": "Delete",
                "claimRef": {key: claim["metadata"][key] for key in ("name", "namespace", "uid")},
                "hostPath": {"path": str(self._folder / name)},
            }
            metadata = {"name": name, "annotations": {"pv.kubernetes.io/provisioned-by": PROVISIONER}}
            self._client.create(PersistentVolume.from_dict({"metadata": metadata, "spec": volume}))
            self.disks.add(name)
        for volume in self._list(PersistentVolume):
            if volume["status"].get("phase") in ("Released", "Failed"):
                self.disks.discard(volume["metadata"]["name"])
                self._client.delete(PersistentVolume, volume["metadata"]["name"])

    def _services(self):
        pods = [
            each
            for each in self._list(Pod, namespace=_NAMESPACE)
            if "deletionTimestamp" not in each["metadata"]
        ]
        for service in self._list(Service, namespace=_NAMESPACE):
            name, spec, place = service["metadata"]["name"], service["spec"], {"namespace": _NAMESPACE}
            is_balanced = spec["type"] == "LoadBalancer"
            address = ADDRESS if is_balanced else spec["clusterIP"], spec["ports"][0]["port"]
            chosen = (each for each in pods if spec["selector"].items() <= each["metadata"]["labels"].items())
            self._targets[address] = next(
                filter(None, (each["status"].get("podIP") for each in chosen)), None
            )
            if address not in self._relays:
                self._relays[address] = self._relay(address)
            if "deletionTimestamp" in service["metadata"]:
                self.balancers.discard(name)
                self._patch(Service, name, {"metadata": {"finalizers": None}}, **place)
            elif is_balanced and name not in self.balancers:
                self._patch(Service, name, {"metadata": {"finalizers": [_FINALIZER]}}, **place)
                self._patch(
                    Service.Status,
                    name,
                    {"status": {"loadBalancer": {"ingress": [{"ip": ADDRESS}]}}},
                    **place,
                )
                self.balancers.add(name)

    def _relay(self, address):
        if address[0] != ADDRESS:
            subprocess.run(["ip", "address", "replace", f"{address[0]}/32", "dev", "br0"], check=True)
            for node in ("n1", "n2", "n3"):
                self._lab.on_node(node, f"ip route replace {address[0]} via {ADDRESS}")
        targets = self._targets

        class Handler(socketserver.BaseRequestHandler):
            def handle(self):
                if not targets[address]:
                    return
                with suppress(OSError), socket.create_connection((targets[address], address[1]), 5) as pod:
                    pod.settimeout(None)
                    threading.Thread(target=_copy, args=(self.request, pod), daemon=True).start()
                    _copy(pod, self.request)

        class Server(socketserver.ThreadingTCPServer):
            allow_reuse_address = daemon_threads = True

        server = Server(address, Handler)
        threading.Thread(target=server.serve_forever, args=(0.05,), daemon=True).start()
        return server


def _copy(source, target):
    with suppress(OSError):
        while data := source.recv(1 << 16):
            target.sendall(data)
        target.shutdown(socket.SHUT_WR)
