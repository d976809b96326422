"""Runs one device plugin for each GPU resource of the node that no other plugin serves, and one for RDMA."""

from gpuyard.agent.kubelet import Kubelet, vendor_of
from gpuyard.agent.notices import Notices
from gpuyard.agent.offer import Offer
from gpuyard.agent.plugin import DevicePlugin, listable
from gpuyard.agent.rdma import RdmaPlugin, rdma_resource


class DevicePlugins:
    def __init__(self, kubelet: Kubelet, notices: Notices) -> None:
        self.listed_ids: dict[str, set[str]] = {}
        """Every id that the kubelet may have from this agent."""
        self._kubelet = kubelet
        self._notices = notices
        self._plugins: dict[str, DevicePlugin] = {}
        self._superseded: dict[str, DevicePlugin] = {}

    def update(self, offer: Offer) -> None:
        served_by_others = set(map(vendor_of, offer.other_plugins))
        devices = [each for each in listable(offer.devices) if each.unit.gpu.vendor not in served_by_others]
        wanted = {each.resource for each in devices} if offer.settings.mode == "device-plugin" else set()
        rdma = rdma_resource(offer)
        wanted |= {rdma} if rdma else set()
        for resource in self._plugins.keys() - wanted:
            # The kubelet knows a plugin by its resource: if this one stopped, it would drop the new one.
            self._superseded[resource] = self._plugins.pop(resource)
        for resource in self._superseded.keys() - offer.other_plugins:
            self._superseded.pop(resource).stop()
        for resource in wanted:
            self.listed_ids.setdefault(resource, set()).update(
                each.kubelet_id for each in devices if each.resource == resource
            )
            if resource not in self._plugins:
                kind = RdmaPlugin if resource == rdma else DevicePlugin
                self._plugins[resource] = kind(resource, self._kubelet, offer)
            self._plugins[resource].update(offer)

    @property
    def are_registered(self) -> bool:
        return all(plugin.is_registered for plugin in self._plugins.values())

    def register(self) -> None:
        for resource, plugin in self._plugins.items():
            if not plugin.is_registered:
                with self._notices.trying(resource):
                    plugin.register()

    def stop(self) -> None:
        for plugin in (*self._plugins.values(), *self._superseded.values()):
            plugin.stop()
