"""`up` and `down` as far as the platforms go. tests/lab and tests/cluster go on to the queue."""

import http.client
import json
import os
import re
import shutil
import subprocess
import sys
import tomllib
from collections import Counter
from pathlib import Path
from types import SimpleNamespace

import pytest

from gpuyard.cli import host_cluster, platform_cluster
from gpuyard.deploy import managed
from gpuyard.remote.ssh import SshTransport
from tests.platforms import accounts
from tests.platforms.empty_accounts import POOLS, spec_text, write_clouds

# The requests that only read.
READS = re.compile(r"GET |POST \S*(token|listManagedInstances|/action)|Describe|GetRole")
EVERYTHING = {
    "gke": "a system cluster firewalls/k8s-0123-node-http-hc networks/gpuyard-lab routers/gpuyard-lab "
    "subnetworks/gpuyard-lab",
    "gce": "firewalls/gpuyard-lab-api firewalls/gpuyard-lab-internal firewalls/gpuyard-lab-ssh "
    "networks/gpuyard-lab addresses/gpuyard-lab forwardingRules/gpuyard-lab-api "
    "forwardingRules/gpuyard-lab-queue routers/gpuyard-lab "
    "subnetworks/gpuyard-lab instances/lab-a-1 instances/lab-system-1 targetInstances/gpuyard-lab",
    "tke": "a system cluster eip endpoint ins ins nat route sg sg subnet subnet vpc",
    "yaook": "floatingips interface lab-a-1 lab-system-1 networks routers security-groups subnets "
    + "security-group-rules " * 4,
}


class Killed(BaseException):
    pass


@pytest.fixture
def cluster(monkeypatch):
    """Stands in for all that follows once the machines exist, and keeps what that would be given."""
    seen = SimpleNamespace(specs=[], is_installed=False)

    class Queue:
        def __init__(self, _, spec, *more):
            self._spec = spec

        def plan(self):
            return [] if seen.is_installed else ["Start it"]

        def archive(self):
            pass

        def install(self, say):
            seen.specs.append(self._spec)
            seen.is_installed = True
            return SimpleNamespace(lines=[])

        def plan_removal(self):
            return []

    def bring_up(spec, *_):
        seen.specs.append(spec)
        Path(spec.kubernetes.kubeconfig).touch()

    nothing = SimpleNamespace(helm=Path, fetch=lambda *_: None)
    monkeypatch.setattr(platform_cluster.ClusterSteps, "_bundle", nothing)
    monkeypatch.setattr(managed, "ManagedQueue", Queue)
    monkeypatch.setattr(host_cluster, "bring_up", bring_up)
    monkeypatch.setattr(platform_cluster.VirtualMachineSteps, "removal", lambda _: None)
    monkeypatch.setattr(SshTransport, "run", lambda *_: "")
    monkeypatch.setattr("gpuyard.kube.drain.Nodes", lambda _: SimpleNamespace(names=[], find=lambda *_: None))
    return seen


@pytest.fixture
def empty(cli, serve, cluster, tmp_path, monkeypatch):
    def make(platform, changes=None):
        # Each imports its SDK, which takes seconds.
        if platform in ("gke", "gce"):
            from tests.platforms.services.google_project import GoogleProject

            # Long enough to be killed in, with few requests spent on waiting.
            monkeypatch.setattr("tests.platforms.services.google.OPERATION_S", 1)
            service = serve(GoogleProject)
            monkeypatch.setenv("GOOGLE_APPLICATION_CREDENTIALS", str(accounts.google_key(tmp_path, service)))
            (tmp_path / "gcloud").touch(0o755)
            for program in ("ssh", "ssh-keygen"):
                (tmp_path / program).symlink_to(shutil.which(program))
            monkeypatch.setenv("PATH", str(tmp_path))
        elif platform == "tke":
            from tests.platforms.services.tencent_account import TencentAccount

            service = serve(TencentAccount)
            service.create_s = service.install_s = 1
            monkeypatch.setenv("TENCENTCLOUD_SECRET_ID", "dummy-id")
            monkeypatch.setenv("TENCENTCLOUD_SECRET_KEY", "dummy-key")
        else:
            from tests.platforms.services.openstack_project import OpenStackProject

            monkeypatch.setattr("tests.platforms.services.openstack.BUILD_S", 1)
            service = serve(OpenStackProject)
            monkeypatch.setenv("OS_CLIENT_CONFIG_FILE", str(write_clouds(tmp_path, service)))
        cli.use(spec_text(platform, service, {"a": POOLS[platform]}))
        cli.set(changes or {})
        return service

    return make


def short_names(service):
    return sorted("/".join(each.split("/")[-2:]) for each in service.contents())


def until_it_lives(cli, monkeypatch, command, kill_before):
    """Kill each run at its first request that changes something. Being killed at a read is no different."""
    request, answer, spared, kills = (
        http.client.HTTPConnection.endheaders,
        http.client.HTTPConnection.getresponse,
        [],
        0,
    )

    def send(connection, *arguments, **options):
        head = b" ".join(connection._buffer).decode()
        action = re.search(r"X-TC-Action: (\w+)", head)
        connection.writes = not READS.match(action[1] if action else head)
        # Every other one, or no run would get any further.
        if connection.writes and kill_before and not spared:
            spared.append(head)
            raise Killed
        return request(connection, *arguments, **options)

    def receive(connection):
        response = answer(connection)
        if connection.writes and response.status < 400:
            spared.clear()
            raise Killed
        return response

    with monkeypatch.context() as patch:
        patch.setattr(http.client.HTTPConnection, "endheaders", send)
        patch.setattr(http.client.HTTPConnection, "getresponse", receive)
        for kills in range(80):
            try:
                cli.succeeds(command, "--yes")
            except Killed:
                continue
            return kills
    pytest.fail(f"{command} got no further")


@pytest.mark.parametrize(
    ("platform", "kill_before"),
    [
        *((each, False) for each in EVERYTHING),
        *(pytest.param(each, True, marks=pytest.mark.slow) for each in EVERYTHING),
    ],
)
def test_up_and_down_resume_wherever_they_are_killed(cli, empty, cluster, monkeypatch, platform, kill_before):
    service = empty(platform)
    assert until_it_lives(cli, monkeypatch, "up", kill_before) >= 5
    assert short_names(service) == sorted(EVERYTHING[platform].split())
    assert list(cluster.specs[-1].pools) in (["system", "a"], ["a", "system"])
    assert until_it_lives(cli, monkeypatch, "down", kill_before) >= 5
    assert (service.contents(), list(Path(os.environ["XDG_STATE_HOME"]).glob("gpuyard/clusters/*"))) == (
        [],
        [],
    )


@pytest.mark.slow
@pytest.mark.parametrize("fault", ["lose", "drop"])
def test_tkgi_resumes_after_each_call_that_is_cut_off(cli, cluster, tkgi, fault):
    cli.use(spec_text("tkgi", None, {"general": "", "a": POOLS["tkgi"]}))
    writes = ["create-compute-profile", "create-cluster", "upgrade"]
    for command, calls in (("up", writes), ("down", ["delete-cluster", "delete-compute-profile"])):
        tkgi.set(faults={each: [fault] for each in calls})
        assert 0 in (cli(command, "--yes").returncode for _ in range(4))
        assert [Counter(tkgi["calls"])[each] for each in calls] == [1] * len(calls)
    assert (tkgi["cluster"], tkgi["profiles"], len(cluster.specs)) == (None, {}, 1)


@pytest.mark.slow
def test_a_new_gke_cluster_has_private_nodes_and_a_kubeconfig_that_needs_no_gcloud(cli, empty):
    google = empty("gke", {"gke.allowed_sources": ["198.51.100.0/24"]})
    said = cli.succeeds("up", "--yes").stdout
    kubeconfig = Path(re.search(r"kubeconfig is (\S+)\.", said)[1])
    assert (kubeconfig.stat().st_mode & 0o777, sys.executable in kubeconfig.read_text()) == (0o600, True)
    assert google.own_cluster["networkConfig"]["defaultEnablePrivateNodes"]
    assert cli.changes() == []
    cli.set({"gke.allowed_sources": ["203.0.113.0/24"]})
    assert cli.differences() == {"gke.allowed_sources": (["198.51.100.0/24"], ["203.0.113.0/24"])}
    cli.succeeds("apply", "--yes")
    assert cli.changes() == []
    cli.set({"gke.network": "other"})
    cli.fails("plan", saying="gke.network: gpuyard-lab -> other can't be changed")
    cli.set({"gke.network": None})
    google.pools["theirs"] = json.loads(
        json.dumps(google.pools["a"] | {"name": "theirs"}).replace('"lab"', '"other"')
    )
    cli.fails("down", "--yes", saying="the cluster has theirs, which gpuyard did not make")
    assert google.calls["delete_pool"] == 0


def test_gce_instances_have_no_address_and_are_reached_with_the_keys_that_google_shows(cli, empty, cluster):
    google = empty("gce")
    cli.succeeds("up", "--yes")
    assert not any(each["networkInterfaces"][0]["accessConfigs"] for each in google.instances.values())
    rules = [each for key, each in google.things.items() if "firewalls" in key]
    opened = {
        port for each in rules if "0.0.0.0/0" in each["sourceRanges"] for port in each["allowed"][0]["ports"]
    }
    assert (opened, {tuple(each["targetTags"]) for each in rules}) == ({"6443", "30750"}, {("gpuyard-lab",)})
    (hosts,) = cluster.specs
    assert (hosts.kubernetes.control_plane, hosts.kubernetes.names) == (["lab-system-1"], [google.address])
    assert (hosts.queue.address, hosts.pools["a"].hosts) == (google.address, ["lab-a-1"])
    config = Path(hosts.ssh.config)
    as_read = subprocess.check_output(["ssh", "-G", "-T", "-F", config, "lab-a-1"], text=True)
    assert "gcloud compute start-iap-tunnel lab-a-1 " in as_read
    assert f"userknownhostsfile {config.with_name('known_hosts')}\n" in as_read
    cli.succeeds("check", config.with_name("applied.toml"))
    assert "ssh-ed25519 AAAAlaba1\n" in config.with_name("known_hosts").read_text()
    config.with_name("id_ed25519").unlink()
    cli.fails("up", "--yes", saying="the VMs' SSH key is not on this machine")


@pytest.mark.slow
def test_down_leaves_a_network_that_was_there(cli, empty):
    google = empty("gce", {"gce.network": "site", "gce.public_ip": False})
    google.add_thing("global/networks/site")
    google.add_thing("regions/us-central1/subnetworks/site", network="global/networks/site")
    google.add_thing("global/firewalls/gke-theirs", network="global/networks/site")
    before = google.contents()
    cli.succeeds("up", "--yes")
    assert "routers/gpuyard-lab" in short_names(google)
    assert not any("forwardingRules" in each for each in google.contents())
    cli.fails("down", saying="there is no terminal to ask on")
    cli.succeeds("down", "--yes")
    assert google.contents() == before


def test_down_leaves_the_cluster_and_the_pools_that_gpuyard_did_not_make(cli, cluster, tke):
    from tests.platforms import specs

    specs.applied(cli, "tke", tke, {"pools.b": {"machine": "S5.LARGE8", "nodes": 1}})
    (theirs,) = (key for key, each in tke.pools.items() if each["Name"] == "b")
    tke.pools[theirs]["Labels"] = []
    tke.DescribeClusterEndpointStatus = lambda **_: {"Status": "NotFound"}
    cli.set({"imported.b": [theirs]})
    cli.fails("up", "--yes", saying="the cluster's API has no endpoint")
    assert "what was imported stays: b" in cli.succeeds("down", "--yes").stdout
    assert list(tke.pools) == [theirs]


def test_all_that_only_a_person_can_do_is_reported_at_once(cli, empty, tmp_path):
    google = empty("gce", {"pools.a.image": "family/missing", "gce.network": "site"})
    (tmp_path / "gcloud").unlink()
    google.metadata, google.quotas = {"enable-oslogin": "TRUE"}, {"NVIDIA_T4_GPUS": (0, 0)}
    said = cli.fails("up", "--yes", saying="nothing was changed").stdout
    for words in (
        "gcloud is not on PATH",
        "no network site",
        "OS Login",
        "no image family/missing",
        "raise the quota",
    ):
        assert words in said
    assert google.contents() == []
    google.forbidden = {"project"}
    cli.fails("up", "--yes", saying="the project needs billing and the Compute Engine API")


def test_tke_names_its_missing_role_and_takes_the_cheapest_system_machine(cli, empty):
    tke = empty("tke", {"tke.kubernetes": "1.31"})
    tke.has_role = False
    said = cli.fails("up", "--yes", saying="grant it TKE_QCSRole").stdout
    assert ("TKE offers no Kubernetes 1.31" in said, tke.contents()) == (True, [])
    tke.has_role = True
    cli.set({"tke.kubernetes": None})
    cli.succeeds("up", "--yes")
    types = {each["Name"]: each["launch"]["InstanceType"] for each in tke.pools.values()}
    assert (types["system"], tke.cluster["ClusterVersion"], cli.changes()) == ("SA5.LARGE8", "1.34.1", [])
    for each in tke.things.values():
        each.update((key, "renamed") for key in list(each) if key.endswith("Name"))
    cli.set({"tke.allowed_sources": ["203.0.113.0/24"]})
    assert cli.differences() == {"admits": (["0.0.0.0/0 to 443"], ["203.0.113.0/24 to 443"])}


@pytest.mark.slow
def test_openstacks_vms_are_reached_through_the_control_plane(cli, empty, cluster):
    cloud = empty("yaook", {"yaook.allowed_sources": ["198.51.100.0/24"]})
    cloud.things["networks-second"] = {"id": "networks-second", "name": "second", "router:external": True}
    cli.fails("up", "--yes", saying="set external_network under [yaook] to public or second")
    cli.set({"yaook.external_network": "public"})
    cli.succeeds("up", "--yes")
    config = Path(cluster.specs[0].ssh.config)
    assert re.search(rf"Host lab-system-1\n  HostName {cloud.address}\n", config.read_text())
    assert re.search(
        r"Host lab-a-1\n  HostName 10\.10\.0\.\d+\n.*\n  ProxyJump lab-system-1", config.read_text()
    )
    key = config.with_name("id_ed25519.pub").read_text().rpartition(" ")[0]
    assert cloud.cloud_config("lab-a-1")["users"][1]["ssh_authorized_keys"] == [key]
    assert tomllib.loads(config.with_name("applied.toml").read_text())["kubernetes"]["pod_network"] == "vxlan"
    assert cli.changes() == []
    cli.set({"yaook.allowed_sources": ["203.0.113.0/24"]})
    cli.succeeds("apply", "--yes")
    assert {each["remote_ip_prefix"] for each in cloud.things.values() if "direction" in each} == {
        None,
        "203.0.113.0/24",
    }


@pytest.mark.slow
def test_up_forms_no_cluster_of_vms_that_apply_made(cli, empty):
    google = empty("gce", {"gce.network": "default"})
    google.add_thing("global/networks/default")
    cli.succeeds("apply", "--yes")
    cli.fails("up", "--yes", saying="`up` did not make this VM")
    cli.succeeds("down", "--yes")
    assert google.contents() == ["global/networks/default"]


@pytest.mark.parametrize(("source", "words"), [("10.0.0.7", '"10.0.0.7/32"'), ("office", "must be a range")])
def test_a_source_must_be_a_range(cli, source, words):
    cli.use(
        spec_text("tkgi", None, {}).replace("tkgi", "tke").partition("hostname")[0]
        + 'region = "ap-guangzhou"'
    )
    cli.set({"pools.a": {"machine": "S5.LARGE8", "nodes": 1}, "tke.allowed_sources": [source]})
    cli.has_error("tke.allowed_sources[0]", words)
