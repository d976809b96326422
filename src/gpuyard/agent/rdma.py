"""Offers the node's InfiniBand or RoCE devices. Pods share them, so any one unit stands for all of them."""

from pathlib import Path

import grpc

from gpuyard.agent.offer import Offer
from gpuyard.agent.plugin import DevicePlugin
from gpuyard.agent.protocols import deviceplugin_pb2 as api
from gpuyard.common import paths
from gpuyard.kube.names import INFINIBAND, ROCE

# More than a node has pods.
_UNITS = 256


def rdma_resource(offer: Offer) -> str | None:
    """With any RoCE port, a pod needs the node's network, where that port's addresses are."""
    active = [port for port in offer.reading.scan.inventory.rdma_ports if port.is_active]
    if not (active and _device_nodes(offer)):
        return None
    return INFINIBAND if all(port.is_infiniband for port in active) else ROCE


def _device_nodes(offer: Offer) -> list[Path]:
    """Without umad and issm, with which a job could manage the fabric."""
    if not (dev := offer.reading.scan.dev_folder):
        return []
    verbs = sorted(dev.glob("infiniband/uverbs*"))
    return [each for each in (*verbs, dev / "infiniband/rdma_cm") if verbs and each.is_char_device()]


class RdmaPlugin(DevicePlugin):
    def _listing(self) -> api.DeviceList:
        listing = api.DeviceList()
        for number in range(_UNITS):
            listing.devices.add(id=f"rdma-{number}", health="Healthy")
        return listing

    def _prefer(self, request: api.PreferenceRequest, _: grpc.ServicerContext) -> api.DeviceSets:
        answer = api.DeviceSets()
        for container in request.containers:
            answer.containers.add(ids=container.required)
        return answer

    def _allocate(self, request: api.DeviceSets, context: grpc.ServicerContext) -> api.Allocation:
        answer = api.Allocation()
        for _ in request.containers:
            given = answer.containers.add()
            for node in _device_nodes(self._offer):
                source = str(paths.as_on_host(node.resolve()))
                given.device_nodes.add(
                    container_path=f"/dev/infiniband/{node.name}", host_path=source, permissions="rw"
                )
        return answer
