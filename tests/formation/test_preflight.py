import time

import pytest

from tests.formation.situations import previews, refusals

THREE = 'control_plane = "gpu[01-03]"\nvirtual_ip = "10.0.0.100"'


def test_fit_hosts_pass(lab):
    lab.add(1, 2, 3)
    plan = lab.plan(THREE)
    assert (refusals(plan), plan.is_blocked) == ("", False)


def test_all_problems_are_reported_together_and_block_every_host(lab):
    first, second, third, _ = lab.add(1, 2, 3, 4)
    first.lines |= {
        "listeners": 'LISTEN 0 4096 *:6443 *:* users:(("haproxy",pid=7,fd=3));'
        "LISTEN 0 1 0.0.0.0:10250 0.0.0.0:*;",
        "memory": "1000000;",
        "leftovers": "/var/lib/etcd/member;",
    }
    second.lines |= {
        "clock": int(time.time()) - 600,
        "machine-id": "id-of-gpu03;",
        "space": "/var/lib 4096 2000000 200000000;",
        "name-servers": "127.0.0.1;::1;",
    }
    third.network("10.0.0.13/24", "10.96.3.1/24")
    plan = lab.plan()
    assert plan.is_blocked
    for words in (
        "gpu01: Kubernetes needs ports that are in use: 6443 (haproxy) and 10250 (a process)",
        "gpu01: it has 976 MiB of memory",
        "gpu01: it has /var/lib/etcd/member from another Kubernetes",
        "behind this machine's",
        "gpu02: it has the same machine id as gpu03",
        "gpu03: it has the same machine id as gpu02",
        "gpu02: /var/lib has 7.6 GiB free, and needs 42.1",
        "gpu02: its resolv.conf names no server but itself",
        "gpu03: it reaches 10.96.3.0/24 through eth1, which overlaps 10.96.0.0/16",
    ):
        assert words in refusals(plan)
    assert "gpu04" not in refusals(plan)


@pytest.mark.parametrize(
    ("name", "words"),
    [
        ("GPU01", "same host name as gpu01"),
        ("gpu_2", "can't be a node's"),
        ("localhost", "can't be a node's"),
    ],
)
def test_a_host_name_must_be_valid_and_its_own(lab, name, words):
    lab.add(1, 2)[1].write("facts/host-name", name)
    assert words in refusals(lab.plan())


def test_swap_is_a_note_unless_the_kubelet_would_refuse_it(lab):
    lab.add(1)[0].lines["swap"] = "/swap.img;"
    assert "/swap.img" in " ".join(previews(lab.plan())["gpu01"].notes)
    assert "swapoff" in refusals(lab.plan('control_plane = "gpu01"\nkubelet.failSwapOn = true'))
    lab.has_nodes("master", kubelet={})
    assert "swapoff" in refusals(lab.plan(""))


def test_a_host_with_several_addresses_needs_a_default_route_or_the_setting(lab):
    lab.add(1)[0].network("10.0.0.11/24", "10.5.0.11/24", has_default=False)
    assert "set kubernetes.host_subnet" in refusals(lab.plan())
    assert (
        lab.plan('control_plane = "gpu01"\nhost_subnet = "10.5.0.0/16"').roster.endpoint == "10.5.0.11:6443"
    )


@pytest.mark.parametrize(
    "make", [lambda host: host.add(membership="foreign"), lambda host: host.daemon("k3s")]
)
def test_a_cluster_that_gpuyard_did_not_make_gets_no_step(lab, make):
    make(lab.add(1)[0])
    plan = lab.plan()
    assert "a cluster that gpuyard did not make" in refusals(plan)
    assert (previews(plan)["gpu01"].steps, plan.is_blocked) == ([], True)


def test_a_member_of_another_cluster_is_not_taken(lab):
    lab.add(1)
    lab.form()
    lab.add(2)
    lab.cluster = None
    lab.form('control_plane = "gpu02"', ["gpu02"])
    assert "gpu02: it belongs to another cluster" in refusals(lab.plan())


def test_someone_elses_kubeconfig_is_not_overwritten(lab):
    lab.add(1)
    (lab.folder / "kubeconfig").write_text("clusters: [mine]")
    assert "gpuyard did not write it" in refusals(lab.plan())


@pytest.mark.parametrize(
    ("settings", "hosts", "words"),
    [
        ('control_plane = "gpu02"', None, "can't become 10.0.0.12:6443"),
        ('control_plane = "gpu02"', ["gpu02"], "no host is left"),
        (THREE, None, "can't become 10.0.0.100:6443"),
        ("", None, "can't become that of a cluster that gpuyard did not form"),
        ('control_plane = "gpu01"\npod_subnet = "10.7.0.0/16"', None, "its pod_subnet is 10.244.0.0/16"),
        ('control_plane = "gpu01"\npod_network = "own"', None, "its pod_network is routes"),
    ],
)
def test_what_a_cluster_can_not_change_is_refused(lab, settings, hosts, words):
    lab.add(1, 2, 3)
    lab.form()
    plan = lab.plan(settings, hosts)
    assert words in refusals(plan)
    assert plan.is_blocked


def test_a_control_plane_that_was_installed_anew_does_not_start_a_second_cluster(lab):
    lab.add(1, 2)
    lab.form()
    for path in ("facts/membership", "var/lib/gpuyard/cluster.json"):
        (lab.hosts["gpu01"].root / path).unlink()
    lab.cluster = None
    assert "no host is left" in refusals(lab.plan())


@pytest.mark.parametrize(
    ("wanted", "unread", "words"),
    [
        ("1.34.1", (), "can't go back"),
        ("1.36.0", (), "go to 1.35 first"),
        ("1.35.0", ["gpu02"], "needs every host"),
    ],
)
def test_an_upgrade_is_one_minor_step_forward_with_all_hosts(lab, wanted, unread, words):
    lab.add(1, 2)
    lab.form()
    assert words in refusals(lab.plan(version=wanted, unread=unread))


def test_a_node_that_is_down_does_not_block_but_a_new_host_does(lab):
    lab.add(1, 2)
    roster = lab.form()
    plan = lab.plan(unread=["gpu02"])
    assert (plan.is_blocked, plan.leavers, plan.roster.as_text()) == (False, [], roster.as_text())
    lab.add(3)
    assert lab.plan(unread=["gpu03"]).is_blocked


def test_the_virtual_ip_must_be_on_the_control_planes_subnet(lab):
    lab.add(1, 2, 3)
    assert "virtual_ip is not in 10.0.0.0/24" in refusals(lab.plan(THREE.replace("10.0.0.100", "10.1.0.1")))


def test_a_clone_does_not_take_the_name_of_a_node_that_is_down(lab):
    lab.add(1, 2)
    lab.form()
    lab.add(3)[0].write("facts/host-name", "gpu02")
    assert "gpu03: the cluster has another node named gpu02" in refusals(lab.plan(unread=["gpu02"]))
    assert refusals(lab.plan(hosts=["gpu01", "gpu03"])) == ""


@pytest.mark.parametrize(
    ("spoil", "words"),
    [
        (lambda host: host.network("10.0.0.99/24"), "not the address with which it joined"),
        (lambda host: host.write("facts/host-name", "gpu_2"), "can't be a node's"),
    ],
)
def test_a_node_that_has_lost_its_address_or_name_stays_in_the_roster(lab, spoil, words):
    lab.add(1, 2, 3)
    roster = lab.form(THREE)
    spoil(lab.hosts["gpu02"])
    plan = lab.plan(THREE)
    assert words in refusals(plan)
    assert (plan.roster, plan.leavers, plan.is_blocked) == (roster, [], False)
