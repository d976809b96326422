"""Describing a cluster of hosts to the queue's installer."""

import os
from collections.abc import Iterable
from pathlib import Path

from gpuyard.bundle.contents import Bundle
from gpuyard.deploy.site import Host as QueueHost
from gpuyard.deploy.site import Site
from gpuyard.formation.host import Host
from gpuyard.formation.situation import Situation

# No such file can exist. One that an earlier cluster has left must not be taken for the new one's.
NOT_YET = Path(os.devnull, "none")


def site_for(found: Situation, bundle: Bundle, hosts: Iterable[Host], path: Path) -> Site:
    listed = [
        QueueHost(
            node.name if found.is_guest(host) and (node := found.node_of(host)) else host.node,
            host.context.name,
            host.network_name or _own_address(host),
            host.transport,
        )
        for host in hosts
    ]
    helm = NOT_YET if path == NOT_YET else bundle.helm()
    contents = bundle.contents
    return Site(
        path, helm, contents.gpuyard_image, contents.job_image, listed, found.spec.kubernetes.virtual_ip
    )


def _own_address(host: Host) -> str:
    address = host.machine.address_for(lambda _: True)
    return str(address.interface.ip) if address else host.node
