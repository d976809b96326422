"""Reaching the API of a cluster that gpuyard has formed, from this machine."""

from collections.abc import Sequence
from contextlib import closing
from pathlib import Path
from tempfile import TemporaryDirectory

from gpuyard.common.errors import HostError
from gpuyard.common.retry import Retrier
from gpuyard.common.text import listed
from gpuyard.formation import kubeconfig
from gpuyard.formation.api import Api
from gpuyard.formation.host import Host
from gpuyard.kube.client import KubeError
from gpuyard.spec.kubernetes import API_PORT
from gpuyard.spec.schema import ClusterSpec

_PATIENCE_S = 45


def api_names(spec: ClusterSpec, leaders: Sequence[Host]) -> list[str]:
    """List the names, besides the cluster's own, under which this machine may reach the API."""
    return [*spec.kubernetes.names, *(host.network_name.lower() for host in leaders if host.network_name)]


def api_servers(spec: ClusterSpec, endpoint: str | None, leaders: Sequence[Host]) -> list[str]:
    """List each `name:port` to try, best first. Behind a cloud's NAT, the cluster's own leads nowhere."""
    servers = [
        f"[{name}]:{API_PORT}" if ":" in name else f"{name}:{API_PORT}" for name in api_names(spec, leaders)
    ]
    if endpoint:
        servers.insert(min(1, len(spec.kubernetes.names)), endpoint)
    return list(dict.fromkeys(servers))


class Access:
    """A working kubeconfig in a temporary file, so that a plan stores nothing."""

    def __init__(self, spec: ClusterSpec, endpoint: str | None, leaders: Sequence[Host]) -> None:
        """`leaders` are control-plane hosts that have joined."""
        self._folder = TemporaryDirectory(prefix="gpuyard-")
        path, servers = Path(self._folder.name, "kubeconfig"), api_servers(spec, endpoint, leaders)
        with closing(transport := leaders[0].transport):
            admin_config = transport.run(f"cat {kubeconfig.ON_HOST}")
        failure = f"nothing answers at {listed(servers, 'or')}"
        for _ in Retrier(_PATIENCE_S, longest_pause_s=2):
            for server in filter(kubeconfig.is_listening, servers):
                self.text = kubeconfig.for_server(admin_config, spec.name, server)
                path.write_text(self.text)
                self.api = Api(path)
                try:
                    self.state = self.api.state(patience_s=0)
                except KubeError as error:
                    failure = error.message.rpartition("; ")[0]
                else:
                    return
        raise HostError(
            f"the cluster's API can't be used from here: {failure}; "
            f"check the firewall, and `journalctl -u kubelet` on {leaders[0].name}"
        )
