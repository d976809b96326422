"""From a spec to the chart's values and the queue's settings, before there is a cluster."""

import json
import tomllib
from pathlib import Path

import jsonschema
import pytest

from gpuyard.batch.config.server import Config
from gpuyard.client.saved_logins import logins_file
from gpuyard.common.errors import RefusedError
from gpuyard.common.host_names import Target
from gpuyard.deploy import queue
from gpuyard.deploy.identities import administrator_of, parse_identity
from gpuyard.deploy.planning import Comparison
from gpuyard.deploy.settings import queue_rules
from gpuyard.deploy.site import Host, Site
from gpuyard.remote.transport import Transport
from gpuyard.spec.chart import CHART
from gpuyard.spec.load import check_text

HOSTS = 'name = "lab"\n[pools.train]\nhosts = ["gpu[01-02]"]\ntaints = ["team=a:NoSchedule"]\n'
GKE = """
name = "lab"
platform = "gke"
gke = {project = "p", location = "us-central1-a"}
[pools.fixed]
gpu = "T4"
nodes = 1
[pools.slices]
gpu = "A100-40GB"
gpus_per_node = 2
nodes = 0
max_nodes = 4
mig.profiles = ["7x1g.5gb"]
"""
ACCOUNTS = {
    "root": "user root:x:0:0:root:/root:/bin/bash\ngroup root:x:0:",
    "admin": "user admin:x:1000:1000::/home/admin:/bin/bash\ngroup admin:x:1000:",
    "user1": "user user1:*:4001:513:One:/home/user1:/bin/sh\ngroup domain users:*:513:a,b\ngroup 77:x:77",
}


class Recorded(Transport):
    """A host with those accounts, and with /home from NFS."""

    def __init__(self, name, login):
        super().__init__(Target(name, name))
        self._login = login

    def run(self, script, timeout_s=600):
        if script.startswith("name="):
            return ACCOUNTS.get(script.split()[0].removeprefix("name="), "")
        return f"login {self._login}\nmount 2 1 0:50 / /home rw - nfs4 files:/home rw\n"


def site_in(folder, nodes=("gpu01", "gpu02"), login="admin", **more):
    hosts = [Host(name, "train", f"10.0.0.{name[-1]}", Recorded(name, login)) for name in nodes]
    return Site(folder / "kubeconfig", Path("helm"), "localhost:5000/gpuyard:7", "jobs:1", hosts, **more)


def spec_of(text):
    checked = check_text(text, Path("/"), queue_rules)
    assert checked.spec, checked.problems
    return checked.spec


def values_and_settings(text, site):
    values = Comparison(spec_of(text), site).values
    jsonschema.validate(values, json.loads((CHART / "values.schema.json").read_text()))
    return values, Config.model_validate(tomllib.loads(values["server"]["config"]))


def test_the_plan_for_bare_hosts(tmp_path, monkeypatch):
    monkeypatch.setattr("os.geteuid", lambda: 0)
    monkeypatch.delenv("SUDO_USER", raising=False)
    assert queue.plan(spec_of(HOSTS), site_in(tmp_path)) == [
        "Start the agent on the nodes of train",
        "Start the queue's server at https://10.0.0.1:30750, "
        "with its database in /var/lib/gpuyard-queue on gpu01",
        "Give jobs /home, which all hosts share",
        "Log you in to the queue, where your jobs run as admin",
    ]
    assert list(tmp_path.iterdir()) == []


def test_the_sites_settings_are_added_to_those_from_the_spec(tmp_path):
    own = """
    [queue]
    host = "gpu02"
    address = "fd00::1"
    chart.server.resources.requests.cpu = 0.5
    [queue.settings]
    slot_weight = 0.25
    notify_command = ["sh", "-c", 'echo "{{ .Values }}"']
    kubernetes.tolerations = ["mine"]
    kubernetes.volumes = [{path = "/data", claim = "sets"}]
    """
    values, config = values_and_settings(HOSTS + own, site_in(tmp_path))
    assert values["image"] == {"repository": "localhost:5000/gpuyard", "tag": "7"}
    assert values["server"]["storage"]["local"]["node"] == "gpu02"
    assert {"key": "team", "operator": "Exists"} in values["tolerations"]
    assert (config.slot_weight, config.notify_command[2]) == (0.25, 'echo "{{ .Values }}"')
    assert {"team", "mine", "nvidia.com/gpu"} <= set(config.kubernetes.tolerations)
    assert [(each.path, each.host_path) for each in config.kubernetes.volumes] == [
        ("/data", None),
        ("/home", "/home"),
    ]
    assert Comparison(spec_of(HOSTS + own), site_in(tmp_path)).url() == "https://[fd00::1]:30750"
    with pytest.raises(RefusedError, match="no host gpu20; did you mean"):
        queue.plan(spec_of(HOSTS + '[queue]\nhost = "gpu20"'), site_in(tmp_path))


def test_a_platforms_pools_can_grow(tmp_path):
    values, config = values_and_settings(GKE, site_in(tmp_path, nodes=(), has_agent=False))
    assert (values["agents"], values["server"]["serviceType"]) == (False, "LoadBalancer")
    ((name, pool),) = config.kubernetes.pools.items()
    assert (name, pool.max_nodes, pool.gpu, pool.devices_per_node) == ("slices", 4, "A100-40GB", 14)
    assert (pool.node_selector, config.kubernetes.node_selector) == ({"gpuyard.io/pool": "slices"}, {})


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("settings.preemt = true", "queue.settings.preemt: unknown key; did you mean preempt?"),
        ("settings.kubernetes.volumes = [{path = '/a'}]", "give one of claim, nfs and host_path"),
        ("address = 'https://gpu01:443'", "without a scheme or a port"),
        ("shared_folders = ['/home/../etc']", "can't be given to jobs"),
        ("chart.server.config = ''", "put these settings in [queue.settings]"),
    ],
)
def test_mistakes_are_found_with_their_line(line, message):
    (problem,) = check_text(f"{HOSTS}[queue]\n{line}\n", Path("/"), queue_rules).problems
    assert message in str(problem)
    assert problem.line == 6


@pytest.mark.parametrize(
    ("caller", "login", "given", "expected"),
    [
        ("user1", "admin", "", ("user1", 4001)),
        ("stranger", "admin", "", ("admin", 1000)),
        ("root", "admin", "", ("admin", 1000)),
        ("root", "", "", ("root", 0)),
        ("user1", "admin", "[queue]\nuser = 'root'", ("root", 0)),
    ],
)
def test_whom_the_administrators_jobs_run_as(tmp_path, monkeypatch, caller, login, given, expected):
    monkeypatch.setattr("os.geteuid", lambda: 0)
    monkeypatch.setenv("SUDO_USER", caller)
    person = administrator_of(spec_of(HOSTS + given), site_in(tmp_path, login=login))
    assert (person.name, person.identity["uid"]) == expected


def test_a_directorys_account():
    groups = {"domain_users": 513, "77": 77}
    assert parse_identity(ACCOUNTS["user1"], "User1") == {
        "uid": 4001,
        "gid": 513,
        "groups": groups,
        "home": "/home/user1",
    }
    assert parse_identity(ACCOUNTS["root"], "0") is None


def test_a_stored_login_leads_to_its_own_specs_queue():
    (file := Path(logins_file())).parent.mkdir(parents=True)
    file.touch(0o600)
    file.write_bytes((Path(__file__).parents[1] / "formats/logins-1.json").read_bytes())
    server = queue.connection(spec_of(HOSTS))
    assert (server.url, server.remote.headers["Authorization"]) == (
        "https://gpu01:30750",
        "Bearer gpuyard_sample",
    )
    assert queue.connection(spec_of(HOSTS.replace("gpu[", "other["))) is None
    queue.forget(spec_of(HOSTS))
    assert not file.exists()
