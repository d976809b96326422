"""The life of a cluster with one control-plane host, as one chain, since forming a cluster takes minutes."""

import tomllib

import pytest

from tests.formation.cluster import LONG_S, Cluster, journal

pytestmark = [pytest.mark.slow, pytest.mark.timeout(3600), pytest.mark.xdist_group("one lab at a time")]

_LISTENER = "systemd-run --unit squatter systemd-socket-activate --listen 10250 true"
_LEFT_ON_A_HOST = """set +e
ls -d /etc/kubernetes/*.conf /etc/kubernetes/manifests/* /var/lib/etcd/member /etc/cni/net.d/* /etc/gpuyard/*
ls -d /usr/local/bin/kube* /usr/local/sbin/gpuyard-[cp]*
ls -d /etc/systemd/system/kubelet* /var/lib/gpuyard/etcd-backups
ip route show proto 173; ip -o link | grep gpuyard; nft list tables | grep -E 'gpuyard|kube-proxy'
ctr -n k8s.io containers ls -q; ctr -n k8s.io images ls -q
exit 0
"""


def test_a_cluster_from_its_first_refusal_to_down_and_up_again(machine_room, bundle):
    cluster = Cluster(machine_room, bundle)
    first, second = machine_room.add_hosts(2)
    _up_writes_a_spec_and_asks(cluster, first)
    machine_room.write_spec(kubernetes="")
    _preflight_reports_everything_and_changes_nothing(cluster, first, second)
    _up_resumes_after_each_kill(cluster, first, second)
    _a_second_run_changes_nothing(cluster, first, second)
    (third,) = machine_room.add_hosts(1)
    _a_host_that_is_lost_half_way_joins_later(cluster, third)
    _a_host_leaves_once_its_job_has_ended(cluster, third)
    _everything_returns_after_a_reboot(cluster, first, second)
    _down_leaves_hosts_on_which_up_works(cluster, first, second)


def _up_writes_a_spec_and_asks(cluster, first):
    result = cluster.gpuyard(
        "up", "gpu[01-02]", "--ssh-config=ssh_config", "--bundle", cluster.bundle, status=1
    )
    assert "kubeadm init" in result.stdout
    spec = tomllib.loads((cluster.room.folder / "cluster.toml").read_text())
    assert spec["kubernetes"]["control_plane"] == ["gpu01"]
    assert [pool["hosts"] for pool in spec["pools"].values()] == [["gpu01", "gpu02"]]
    assert first.attempt("ls /var/lib/gpuyard").returncode


def _preflight_reports_everything_and_changes_nothing(cluster, first, second):
    spec = cluster.room.folder / "cluster.toml"
    text, machine_id = spec.read_text(), second.sh("cat /etc/machine-id")
    first.sh(f"{_LISTENER}; ip route add 10.244.7.0/24 via {cluster.room.ADDRESS}")
    second.sh(f"echo {first.sh('cat /etc/machine-id').strip()} > /etc/machine-id; mkdir -p /var/lib/k0s")
    before = first.checksums(), second.checksums()
    said = cluster.gpuyard("up", "--yes", "--bundle", cluster.bundle, status=1).stdout
    for words in (
        "in use: 10250",
        "set another kubernetes.pod_subnet",
        "same machine id as gpu01",
        "/var/lib/k0s",
    ):
        assert words in said
    assert (first.checksums(), second.checksums()) == before
    assert spec.read_text() == text
    first.sh("systemctl stop squatter; ip route delete 10.244.7.0/24")
    second.sh(f"echo {machine_id.strip()} > /etc/machine-id; rmdir /var/lib/k0s")


def _up_resumes_after_each_kill(cluster, first, second):
    cluster.kill_up_at("gpu02: Load ")
    cluster.kill_up_at("gpu01: Start the cluster", once=lambda: "init" in journal(first))
    cluster.kill_up_at("gpu02: Join the cluster")
    assert set(cluster.up()) == {"gpu01", "gpu02"}
    assert journal(first).count("init") == 1
    settings = tomllib.loads((cluster.room.folder / "cluster.toml").read_text())["kubernetes"]
    assert (settings["control_plane"], settings["bundle"]) == (["gpu01"], str(cluster.bundle))
    assert cluster.room.kubeconfig.stat().st_mode & 0o777 == 0o600
    cluster.check_job()
    cluster.check_pod_network([first, second])


def _a_second_run_changes_nothing(cluster, *hosts):
    before = [journal(host) for host in hosts]
    cluster.gpuyard("plan", "--exit-code")
    # With nothing to change, there is no question to answer.
    assert "2 unchanged" in cluster.gpuyard("apply").stdout
    assert [journal(host) for host in hosts] == before


def _a_host_that_is_lost_half_way_joins_later(cluster, host):
    spare = f'[pools.spare]\nhosts = ["{host.name}"]\nlabels = {{ team = "a" }}'
    cluster.room.write_spec(cluster.room.hosts[:2], more=spare)
    process, log = cluster.start_up(f"{host.name}: Load ")
    host.power_off()
    # Otherwise ssh would wait two minutes for an answer.
    host.power_on()
    host.sh("systemctl stop ssh.socket ssh.service")
    assert process.wait(LONG_S) == 1
    assert f"{host.name} failed" in log.read_text()
    assert "The queue at" in log.read_text()
    assert set(cluster.nodes()) == {"gpu01", "gpu02"}
    host.power_off()
    host.power_on()
    assert cluster.up() == {"gpu01": "unchanged", "gpu02": "unchanged", host.name: "changed"}
    assert cluster.nodes()[host.name]["metadata"]["labels"]["team"] == "a"
    cluster.check_pod_network(cluster.room.hosts)


def _a_host_leaves_once_its_job_has_ended(cluster, host):
    room, gate = cluster.room, cluster.room.home / "admin/gate"
    script = "touch /home/admin/gate; while [ -e /home/admin/gate ]; do sleep 1; done"
    job, _ = room.start(
        "qsub", "-sync", "y", "-b", "y", "-l", f"gpu=1,h={host.name}", "-shell", "n", "sh", "-c", script
    )
    cluster.eventually(lambda: gate.exists() or job.poll() is not None)
    assert gate.exists()
    assert "jobs are running" in cluster.gpuyard("down", "--yes", "--bundle", cluster.bundle, status=1).stderr
    room.write_spec(room.hosts[:2])
    asked = cluster.gpuyard("up", "--bundle", cluster.bundle, status=1)
    assert f"Drain {host.name} and take it out" in asked.stdout
    assert "add --yes" in asked.stderr
    process, log = cluster.start_up("waiting for 1 running batch job")
    gate.unlink()
    assert (job.wait(LONG_S), process.wait(LONG_S)) == (0, 0), log.read_text()
    assert set(cluster.nodes()) == {"gpu01", "gpu02"}
    assert host.sh(_LEFT_ON_A_HOST) == ""
    assert host.address not in room.hosts[0].sh("ip route")
    host.power_off()


def _everything_returns_after_a_reboot(cluster, *hosts):
    for host in hosts:
        host.reboot()
    cluster.check_pod_network(hosts)
    cluster.check_job()
    # A network manager that restarts drops the routes.
    hosts[0].sh("ip route flush proto 173; nft delete table ip gpuyard")
    cluster.eventually(lambda: hosts[1].address in hosts[0].sh("ip route"))


def _down_leaves_hosts_on_which_up_works(cluster, *hosts):
    cluster.gpuyard("down", "--yes")
    assert [host.sh(_LEFT_ON_A_HOST) for host in hosts] == ["", ""]
    assert not cluster.room.kubeconfig.exists()
    assert "2 unchanged" in cluster.gpuyard("down").stdout
    assert set(cluster.up().values()) == {"changed"}
    cluster.check_job()
