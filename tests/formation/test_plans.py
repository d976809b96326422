import subprocess
from pathlib import Path

import pytest
import yaml

from gpuyard.common.errors import RefusedError
from gpuyard.formation.api import node_view
from gpuyard.formation.kubeadm_config import Invitation, join_config, sharing_config
from gpuyard.formation.kubeconfig import for_server
from gpuyard.formation.roster import read_roster
from gpuyard.hosts.journal import CLUSTER_SETTINGS, StepRecord
from gpuyard.hosts.plan.undo import leaving_planner, undo_planner
from gpuyard.hosts.survey.manifest import ROSTER
from gpuyard.hosts.survey.saving import snapshot_bytes
from gpuyard.spec.schema import Pool
from tests.formation.situations import previews, refusals
from tests.hosts.test_runtime_config import dump, release_of
from tests.support.requirements import require_tool
from tests.support.surveys import keys, new_files
from tests.tools.table import CONDA

THREE = 'control_plane = "gpu[01-03]"\nvirtual_ip = "10.0.0.100"'
CONFIG = "/etc/containerd/config.toml"


def ranges(roster):
    return {member.node: member.pods for member in roster.members}


def test_one_host_starts_the_cluster_and_the_others_join(lab):
    lab.add(1, 2, 3, 4)
    steps = {name: keys(plan) for name, plan in previews(lab.plan(THREE)).items()}
    assert steps["gpu01"][-2:] == ["virtual-ip", "init"]
    assert steps["gpu02"][-2:] == steps["gpu03"][-2:] == ["join", "virtual-ip"]
    assert steps["gpu04"][-1] == "join"
    assert {"upkeep", "keepalived"} <= set(steps["gpu03"]) - set(steps["gpu04"])


def test_kubeadm_takes_the_configs(lab):
    lab.add(1, 2, 3)
    plan = lab.plan(f"{THREE}\nkubelet.maxPods = 50", pool='taints = "a=b:PreferNoSchedule"')
    start = new_files(previews(plan)["gpu01"])["/etc/gpuyard/kubeadm.yaml"]
    _, cluster, kubelet, proxy = yaml.safe_load_all(start)
    assert (cluster["controlPlaneEndpoint"], kubelet["maxPods"], proxy["mode"]) == (
        "10.0.0.100:6443",
        50,
        "nftables",
    )
    member, key = plan.roster.members[1], "ab" * 32
    joining = join_config(member, Pool(), Invitation("abcdef.0123456789abcdef", "", key))
    # kubeadm checks that the file exists.
    joining = joining.replace("/run/gpuyard/join/discovery.yaml", "/dev/null")
    for text in (start, joining, sharing_config(member, cluster, key)):
        (lab.folder / "config.yaml").write_text(text)
        command = [
            require_tool(CONDA) / "bin/kubeadm",
            "config",
            "validate",
            "--config",
            lab.folder / "config.yaml",
        ]
        result = subprocess.run(command, capture_output=True, text=True)
        assert result.returncode == 0, result.stderr


def test_a_kernel_without_nftables_for_kube_proxy_gets_iptables(lab):
    lab.add(1, 2)[1].write("proc/sys/kernel/osrelease", "4.18.0-553.el8.x86_64")
    assert "mode: iptables" in new_files(previews(lab.plan())["gpu01"])["/etc/gpuyard/kubeadm.yaml"]


def test_members_keep_their_pod_ranges_and_a_freed_one_is_not_the_next(lab):
    lab.add(2, 3, 4)
    before = lab.form('control_plane = "gpu02"')
    lab.add(1)
    plan = lab.plan('control_plane = "gpu02"', ["gpu01", "gpu02", "gpu04"])
    assert ranges(plan.roster) == {
        "gpu01": "10.244.3.0/24",
        "gpu02": "10.244.0.0/24",
        "gpu04": "10.244.2.0/24",
    }
    assert (plan.roster.id, plan.roster.generation) == (before.id, before.generation + 1)
    assert [each.node for each in plan.leavers] == ["gpu03"]


def test_the_copy_on_a_host_that_missed_a_change_does_not_count(lab):
    lab.add(1, 2, 3)
    stale = lab.form()
    newest = lab.form(hosts=["gpu01", "gpu02"])
    lab.hosts["gpu01"].write(ROSTER[1:], stale.as_text())
    plan = lab.plan(hosts=["gpu01", "gpu02"])
    assert (plan.roster.as_text(), plan.leavers) == (newest.as_text(), [])


def test_workers_that_are_promoted_leave_and_join_again(lab):
    lab.add(1, 2, 3)
    lab.form(THREE.replace("gpu[01-03]", "gpu01"))
    plan = lab.plan(THREE)
    assert refusals(plan) == ""
    assert [(each.node, each.etcd_address) for each in plan.leavers] == [("gpu02", None), ("gpu03", None)]


def test_hosts_on_two_subnets_get_vxlan(lab):
    lab.add(1, 2)[1].network("10.1.0.12/24")
    settings = new_files(previews(lab.plan())["gpu01"])["/etc/gpuyard/pod-network"]
    assert "network vxlan 10.244.0.0/16 10.96.0.0/16 1450\n" in settings
    assert "vxlan" in refusals(lab.plan('control_plane = "gpu01"\npod_network = "routes"'))


def test_an_upgrade_replaces_a_kubelet_only_in_a_step_that_drains(lab):
    lab.add(1, 2)
    lab.form()
    plans = previews(lab.plan(version="1.35.0"))
    assert keys(plans["gpu01"])[-2:] == ["upgrade", "upgrade-kubelet"]
    assert "upgrade" not in keys(plans["gpu02"])
    steps = plans["gpu02"].steps
    assert [
        step.disrupts for step in steps if any("kubelet" in each.destination for each in step.uploads)
    ] == [True]


def test_a_node_whose_gpus_are_refused_still_gets_routes(lab):
    lab.add(1)
    lab.form()
    plan = lab.plan(pool="gpus_per_node = 8")
    assert "its pool has 8" in refusals(plan)
    assert previews(plan)["gpu01"].step("pod-network")
    assert not plan.is_blocked


def test_nodes_of_a_named_cluster_get_only_gpuyards_images(lab):
    first, _ = lab.add(1, 2)
    first.add(membership="foreign").containerd("version = 2")
    lab.has_nodes("gpu01")
    plans = previews(lab.plan(""))
    assert [step.key for step in plans["gpu01"].steps if step.is_for_cluster] == ["images"]
    assert keys(plans["gpu02"])[-1] == "join"
    assert "pod-network" not in keys(plans["gpu02"])
    lab.has_nodes("gpu01", version=None)
    assert "kubeadm did not make that cluster" in refusals(lab.plan(""))


DOCKERS = '# Docker\'s\ndisabled_plugins = ["cri"]\n'
DEBIANS = 'version = 2\n[plugins."io.containerd.grpc.v1.cri".cni]\nbin_dir = "/usr/lib/cni"\n'
CGROUPFS = "version = 3\n[plugins.'io.containerd.cri.v1.runtime'.containerd.runtimes.runc.options]\n"
CGROUPFS += "SystemdCgroup = false\n"


@pytest.mark.parametrize(
    ("text", "program"),
    [
        *((text, "containerd") for text in (DOCKERS, DEBIANS)),
        *((text, "containerd-2") for text in (None, DOCKERS, DEBIANS, CGROUPFS)),
    ],
)
def test_containerd_takes_what_a_kubelet_needs_from_one_edit(lab, text, program):
    """With no text, the host has no containerd."""
    (host,) = lab.add(1)
    if text:
        host.containerd(text, release_of(program))
    plan = lab.plan()
    preview = previews(plan)["gpu01"]
    assert bool(preview.step("containerd").uploads) == (text is None)
    host.containerd(new_files(preview)[CONFIG], release_of(program)).add(
        unit_files="containerd.service enabled"
    )
    taken = dump(program, host.root / CONFIG[1:])

    def values(*names):
        return [
            value for key, value in taken.items() if key[-1] in names and value and "verifier" not in str(key)
        ]

    assert values("SystemdCgroup") == [True, True]
    assert values("bin_dir", "bin_dirs") in (["/opt/cni/bin"], [["/opt/cni/bin"]])
    assert values("sandbox_image", "sandbox") == [plan.bundle.contents.pause_image]
    assert (values("enable_cdi"), values("disabled_plugins")) == ([True], [])
    assert not {"containerd", "runtime"} & set(keys(previews(lab.plan())["gpu01"]))


def test_a_containerd_without_cdi_is_refused(lab):
    lab.add(1)[0].containerd("version = 2", "1.6.20")
    assert "older than 1.7" in refusals(lab.plan())


def test_undo_leaves_a_node_in_its_cluster_and_down_leaves_its_driver(lab):
    (host,) = lab.add(1)
    for number, (key, settings) in enumerate(
        [("containerd", "a"), ("driver", "a"), ("join", CLUSTER_SETTINGS)], 1
    ):
        record = StepRecord(key=key, title=key, use="containers", settings=settings)
        host.write(f"var/lib/gpuyard/journal/{number:06}/step.json", record.model_dump_json())
    facts = host.facts()
    assert keys(undo_planner(facts, everything=True)(facts)) == ["driver"]
    assert keys(leaving_planner(facts)(facts)) == ["join"]


def test_the_first_version_of_the_roster_opens_and_a_tampered_or_newer_one_does_not(lab):
    (host,) = lab.add(1)
    text = (Path(__file__).parents[1] / "formats/roster-1.json").read_text()
    host.write(ROSTER[1:], text)
    assert ranges(read_roster(host.facts())) == {"gpu01": "10.244.0.0/24"}
    for old, new, words in (
        ('"version": 1', '"version": 2', "newer"),
        ("10.0.0.11", "10.0.0.11\\n}", "damaged"),
    ):
        host.write(ROSTER[1:], text.replace(old, new))
        with pytest.raises(RefusedError, match=words):
            read_roster(host.facts())


def test_a_snapshot_of_a_node_names_no_host(lab):
    (host,) = lab.add(1)
    for path, text in new_files(previews(lab.plan(THREE.replace("[01-03]", "01")))["gpu01"]).items():
        host.write(path[1:], text)
    saved = snapshot_bytes(host.facts().tree, "host.tar")
    assert b"gpuyard-pod-network.service" in saved
    assert b"gpu01" not in saved
    assert b"10.0.0.11" not in saved


def test_a_pools_labels_and_taints_replace_only_its_earlier_ones():
    others = {"key": "node.kubernetes.io/not-ready", "effect": "NoSchedule"}
    marks = {"gpuyard.io/pool-labels": "old", "gpuyard.io/pool-taints": "a=1:NoSchedule"}
    metadata = {
        "name": "n",
        "resourceVersion": "1",
        "labels": {"old": "x", "mine": "y"},
        "annotations": marks,
    }
    node = {
        "metadata": metadata,
        "spec": {"taints": [others, {"key": "a", "value": "1", "effect": "NoSchedule"}]},
    }
    assert node_view(node).pool_patch(Pool(labels={"old": "x"}, taints=["a=1:NoSchedule"])) is None
    patch = node_view(node).pool_patch(Pool(labels={"new": "z"}))
    assert (patch["metadata"]["labels"], patch["spec"]["taints"]) == ({"old": None, "new": "z"}, [others])


def test_a_host_can_not_put_a_command_into_the_administrators_kubeconfig():
    user = {"client-certificate-data": "a", "client-key-data": "b", "exec": {"command": "evil"}}
    source = {"clusters": [{"cluster": {"certificate-authority-data": "c"}}], "users": [{"user": user}]}
    config = yaml.safe_load(for_server(yaml.safe_dump(source), "lab", "gpu01:6443"))
    assert config["users"][0]["user"] == {"client-certificate-data": "a", "client-key-data": "b"}
