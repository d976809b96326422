"""The inventory of a cluster: the nodes that it has, and those that an autoscaler could add."""

from collections import Counter

from gpuyard.batch.config.server import Config
from gpuyard.batch.runner import NodeDetails
from gpuyard.common.json_types import Json
from gpuyard.dialects.gridengine.architectures import arch_name
from gpuyard.kube.api import Api
from gpuyard.runners.kubernetes.nodes.cache import ClusterCache
from gpuyard.runners.kubernetes.nodes.loads import NodeLoads
from gpuyard.runners.kubernetes.nodes.pools import Pools
from gpuyard.scheduler.nodes import Node


class ClusterNodes:
    def __init__(self, api: Api, config: Config, server: str, options: Json) -> None:
        """`options` are the command line's `namespace`, `image` and `slots`, which override config.toml."""
        self._options = options
        self.cache = ClusterCache(api, self._with_options(config), server, options["namespace"])
        self.pools, self.loads = Pools(self.cache), NodeLoads()
        self.repairs = self.cache.repairs

    def _with_options(self, config: Config) -> Config:
        image, slots = (
            self._options["image"] or config.kubernetes.image,
            self._options["slots"] or config.slots,
        )
        kubernetes = config.kubernetes.model_copy(update={"image": image})
        return config.model_copy(update={"kubernetes": kubernetes, "slots": slots})

    @property
    def arch(self) -> str:
        counts = Counter(host.arch for host in self.cache.in_use())
        return counts.most_common(1)[0][0] if counts else arch_name("amd64")

    def nodes(self) -> list[Node]:
        if not self.cache.is_loaded:
            return []
        return [*(host.node for host in self.cache.hosts.values() if host.node), *self.pools.planned.values()]

    def current_name(self, name: str) -> str:
        return name

    def load(self, node: str) -> Json:
        return self.loads.load(self.cache.host(node))

    def describe(self, node: str) -> NodeDetails:
        return self.loads.details(self.cache.host(node))

    async def refresh(self, config: Config) -> None:
        self.cache.reconfigure(self._with_options(config))
        self.pools.update()

    async def refresh_idle_gpus(self) -> None:
        """There is nothing to do, because the watches report other pods' GPUs."""
