"""Gives the pods of a job over several nodes the InfiniBand or RoCE devices that the agent offers."""

from collections.abc import Sequence

from gpuyard.batch.config.kubernetes import KubernetesConfig
from gpuyard.kube.names import INFINIBAND, ROCE
from gpuyard.runners.kubernetes.nodes.host import Host


def with_rdma(settings: KubernetesConfig, hosts: Sequence[Host]) -> list[KubernetesConfig]:
    """The settings for the pod on each host. Either all get devices or none, as ranks must agree on a way."""
    gangs = settings.gangs
    # A site that names resources has a plugin of its own.
    if len(hosts) < 2 or not gangs.rdma or gangs.resources:
        return [settings] * len(hosts)
    offered = [next(filter(host.has_resource, (INFINIBAND, ROCE)), None) for host in hosts]
    if None in offered:
        return [settings] * len(hosts)
    host_network = gangs.host_network or ROCE in offered
    changed = (
        gangs.model_copy(update={"resources": {name: 1}, "host_network": host_network}) for name in offered
    )
    return [settings.model_copy(update={"gangs": each}) for each in changed]
