"""Three control-plane hosts behind a virtual IP."""

import shutil

import pytest

from tests.formation.cluster import Cluster
from tests.tools.table import LAB

pytestmark = [pytest.mark.slow, pytest.mark.timeout(3600), pytest.mark.xdist_group("one lab at a time")]

_CERTIFICATE = "sha256sum /etc/kubernetes/pki/apiserver.crt /etc/kubernetes/pki/etcd/peer.crt"


def test_the_cluster_outlives_a_host_and_can_be_restored(machine_room, bundle):
    cluster, hosts = Cluster(machine_room, bundle), machine_room.add_hosts(3)
    _give_containerd_2_as_docker_would(machine_room, hosts[1])
    _write_spec(machine_room, hosts)
    assert set(cluster.up().values()) == {"changed"}
    assert cluster.etcd_members(hosts[0]) == ["gpu01", "gpu02", "gpu03"]
    assert f"https://{machine_room.SPARE_ADDRESS}:6443" in machine_room.kubeconfig.read_text()
    _certificates_are_renewed_only_when_due(cluster, hosts[1])
    _etcd_is_restored(cluster, hosts)
    _the_address_moves_when_its_host_is_lost(cluster, hosts)


def _give_containerd_2_as_docker_would(room, host):
    for program in (*(LAB.folder / "forky/usr/bin").iterdir(), LAB.folder / "bin/runc"):
        shutil.copy(program, room.home / f"runtime-{program.name}")
    host.sh("""for each in /home/runtime-*; do mv "$each" "/usr/bin/${each#*-}"; done
mkdir -p /etc/containerd
echo 'disabled_plugins = ["cri"]' > /etc/containerd/config.toml
printf '%s\\n' '[Service]' Type=notify ExecStart=containerd KillMode=process Delegate=yes \\
  '[Install]' WantedBy=multi-user.target > /usr/lib/systemd/system/containerd.service
systemctl enable --now containerd""")


def _write_spec(room, hosts):
    names = [host.name for host in hosts]
    # The queue's database is on one host, which must not be the one that is lost.
    settings = f'control_plane = {names}\nvirtual_ip = "{room.SPARE_ADDRESS}"'
    room.write_spec(hosts, settings, '[queue]\nhost = "gpu03"')


def _holders(room, hosts):
    return [host for host in hosts if f" {room.SPARE_ADDRESS}/" in host.sh("ip -o address")]


def _certificates_are_renewed_only_when_due(cluster, host):
    assert host.sh("systemctl is-active gpuyard-certificates.timer") == "active\n"
    before = host.sh(_CERTIFICATE)
    host.sh("systemctl start gpuyard-certificates.service")
    assert host.sh(_CERTIFICATE) == before
    host.sh("gpuyard-control-plane renew 366")
    assert set(host.sh(_CERTIFICATE).splitlines()).isdisjoint(before.splitlines())
    cluster.log("renewed")


def _etcd_is_restored(cluster, hosts):
    """As docs/up.md has it."""
    kubectl = cluster.room.kubectl
    cluster.eventually(lambda: kubectl("create", "configmap", "before", check=False))
    assert hosts[0].sh("systemctl is-active gpuyard-etcd-backup.timer") == "active\n"
    hosts[0].sh(
        "systemctl start gpuyard-etcd-backup.service; cp /var/lib/gpuyard/etcd-backups/*.db /home/etcd.db"
    )
    kubectl("delete", "configmap", "before")
    kubectl("create", "configmap", "after")
    assert "first run" in hosts[0].attempt("gpuyard-control-plane restore /home/etcd.db").stderr
    for host in hosts:
        host.sh("gpuyard-control-plane stop")
    assert "nothing was replaced" in hosts[0].attempt("gpuyard-control-plane restore /etc/hostname").stderr
    for host in hosts:
        host.sh("gpuyard-control-plane restore /home/etcd.db")
    cluster.eventually(lambda: cluster.get("configmap", "before"))
    assert "after" not in kubectl("get", "configmaps")
    cluster.eventually(
        lambda: all(not host.attempt("gpuyard-control-plane is-ready").returncode for host in hosts)
    )
    cluster.log("restored")


def _the_address_moves_when_its_host_is_lost(cluster, hosts):
    room = cluster.room
    if _holders(room, hosts) == hosts[2:]:
        hosts[2].sh("systemctl stop gpuyard-virtual-ip")
        cluster.eventually(lambda: _holders(room, hosts[:2]))
        hosts[2].sh("systemctl start gpuyard-virtual-ip")
    cluster.eventually(lambda: len(_holders(room, hosts)) == 1)
    (lost,) = _holders(room, hosts)
    others = [host for host in hosts if host is not lost]
    lost.power_off()
    cluster.eventually(lambda: cluster.ready_nodes() == {host.name for host in others})
    assert len(_holders(room, others)) == 1
    cluster.check_job()

    (spare,) = room.add_hosts(1)
    _write_spec(room, [*others, spare])
    assert cluster.up()[lost.name] == "changed"
    names = sorted(host.name for host in (*others, spare))
    assert cluster.etcd_members(spare) == sorted(cluster.ready_nodes()) == sorted(cluster.nodes()) == names
