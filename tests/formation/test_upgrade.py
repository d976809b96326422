"""An upgrade by one minor version, on VXLAN, and a second spec that joins a host to that cluster."""

import json
import re

import pytest

from gpuyard.bundle.stored import open_bundle
from tests.formation.cluster import Cluster

pytestmark = [pytest.mark.slow, pytest.mark.timeout(3600), pytest.mark.xdist_group("one lab at a time")]

_SETTINGS = 'control_plane = ["gpu01"]\npod_network = "vxlan"\n'


def test_an_upgrade_and_a_cluster_that_is_someone_elses(machine_room, older_bundle, bundle):
    room, cluster = machine_room, Cluster(machine_room, older_bundle)
    old, new = (open_bundle(each).contents.kubernetes for each in (older_bundle, bundle))
    hosts = room.add_hosts(2)
    room.write_spec(kubernetes=_SETTINGS)
    cluster.up()
    assert "gpuyard-vxlan" in hosts[0].sh("ip route")
    cluster.check_pod_network(hosts)
    assert _kubelets(cluster) == {old}

    _fit_the_corefile_to_the_test_image(cluster)
    assert "kubernetes.version" in cluster.gpuyard("up", "--yes", "--bundle", bundle, status=1).stderr
    room.write_spec(kubernetes=f'{_SETTINGS}version = "{new}"')
    cluster.bundle = bundle
    assert set(cluster.up().values()) == {"changed"}
    assert _kubelets(cluster) == {new}
    assert f"v{new}" in room.kubectl("get", "--raw", "/version")
    assert f"kube-proxy:v{new}" in room.kubectl("-n=kube-system", "get", "daemonset", "kube-proxy", "-o=wide")
    assert not any(node["spec"].get("unschedulable") for node in cluster.nodes().values())
    assert hosts[0].sh("ls /var/lib/gpuyard/etcd-backups")
    cluster.gpuyard("plan", "--exit-code")
    cluster.check_pod_network(hosts)
    cluster.check_job()

    _someone_elses_cluster_is_joined_and_never_reset(cluster, hosts)


def _fit_the_corefile_to_the_test_image(cluster):
    """That CoreDNS is older than two of its lines, so kubeadm would refuse to migrate them."""
    config_map = ("-n=kube-system", "configmap", "coredns")
    text = re.sub(r" *disable .*\n", "", cluster.get(*config_map)["data"]["Corefile"])
    cluster.room.kubectl("patch", *config_map, "--patch", json.dumps({"data": {"Corefile": text}}))


def _kubelets(cluster):
    versions = (node["status"]["nodeInfo"]["kubeletVersion"] for node in cluster.nodes().values())
    return {version.removeprefix("v").partition("-")[0] for version in versions}


def _someone_elses_cluster_is_joined_and_never_reset(cluster, hosts):
    room = cluster.room
    # Without gpuyard's records, the hosts are as if someone had run kubeadm by hand.
    for host in hosts:
        host.sh("cd /var/lib/gpuyard; rm -r joined cluster.json journal")
    for command in ("up", "down"):
        said = cluster.gpuyard(command, "--yes", "--bundle", cluster.bundle, status=1).stdout
        assert "a cluster that gpuyard did not make" in said
    assert cluster.ready_nodes() == {"gpu01", "gpu02"}

    (third,) = room.add_hosts(1)
    # That cluster's network plugin.
    plugin = {
        "type": "bridge",
        "isDefaultGateway": True,
        "ipam": {"type": "host-local", "subnet": "10.244.9.0/24"},
    }
    config = json.dumps({"cniVersion": "1.0.0", "name": "site", "plugins": [plugin]})
    third.sh(f"mkdir -p /etc/cni/net.d; echo '{config}' > /etc/cni/net.d/10-site.conflist")
    hosts[0].sh(f"ip route add 10.244.9.0/24 via {third.address}")
    room.write_spec(kubernetes=f'kubeconfig = "{room.kubeconfig}"')
    assert cluster.up()[third.name] == "changed"
    assert cluster.ready_nodes() == {"gpu01", "gpu02", "gpu03"}
    cluster.gpuyard("down", "--yes")
    assert set(cluster.nodes()) == cluster.ready_nodes() == {"gpu01", "gpu02"}
    assert room.kubeconfig.exists()
