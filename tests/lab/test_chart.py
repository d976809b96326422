"""The Helm chart, with the agent as a pod under its own account."""

import base64
import json
import os
import re
import subprocess

import pytest

from tests.lab.probe import PROBE, own_nodes
from tests.support import image
from tests.support.guides import Guide
from tests.support.machines import FakeMachine
from tests.support.waiting import until
from tests.support.yard import GPUYARD, assert_refused, gpuyard
from tests.tools.table import LAB

pytestmark = pytest.mark.xdist_group("one lab at a time")

ACCOUNT = "system:serviceaccount:gpuyard:gpuyard-agent"
SPEC = 'name = "lab"\n[pools.train]\ngpu = "T4"\nhosts = ["n3"]\nagent.mode = "{mode}"\n'
SERVER_CONFIG = """
[projects.vision]
groups = ["nobody-is-in-this"]
[users.user1]
uid = 4001
groups.vision = 5000
subjects = ["system:serviceaccount:default:trainer"]
projects = ["vision"]
[users.root]
uid = 0
subjects = ["system:serviceaccount:default:admin"]
[kubernetes]
image = "localhost/busybox:1"
image_pull_policy = "Never"
cpus_per_slot = 0.25
volumes = [{{path = "/shared", host_path = "{shared}"}}]
"""


@pytest.fixture(scope="module")
def helm(lab, built_image, tmp_path_factory):
    folder, tools = tmp_path_factory.mktemp("chart"), LAB.folder / "bin"
    lab.import_image("n3", built_image.archive())
    machine = FakeMachine(folder / "machine", real_nodes=True)
    for bus in ("04", "05"):
        machine.nvidia(f"0000:{bus}:00.0", "1eb8", "Tesla T4", 15360)
    # The lab has no kube-proxy to lead to the API server.
    environment = {
        "GPUYARD_SNAPSHOT": f"/host{machine.root}",
        "KUBERNETES_SERVICE_HOST": "10.77.0.1",
        "KUBERNETES_SERVICE_PORT": "6443",
    }
    values = {
        "image": {"repository": image.NAME, "tag": image.TAG, "pullPolicy": "Never"},
        "extraEnv": [{"name": name, "value": value} for name, value in environment.items()],
    }
    values["server"] = {"extraEnv": values["extraEnv"][1:], "nodeSelector": {"kubernetes.io/hostname": "n3"}}
    (folder / "lab.json").write_text(json.dumps(values))

    def run(verb, mode=None, *more):
        arguments = [verb, "gpuyard", "--namespace=gpuyard", "--wait", "--timeout=120s", *more]
        if mode:
            (folder / "cluster.toml").write_text(SPEC.format(mode=mode))
            (folder / "pools.yaml").write_text(gpuyard("chart", "--values", folder / "cluster.toml").stdout)
            arguments += [
                gpuyard("chart").stdout.strip(),
                "--create-namespace",
                "-f",
                "lab.json",
                "-f",
                "pools.yaml",
            ]
        command = [lab.state / "in", tools / "helm", "--kubeconfig", lab.state / "kubeconfig", *arguments]
        result = subprocess.run(
            command, cwd=folder, env={**os.environ, "HOME": str(folder)}, capture_output=True, text=True
        )
        assert result.returncode == 0, result.stderr + lab.kubectl("describe", "pods", "-n", "gpuyard")

    yield run
    lab.clear()


def agent_pods(lab):
    return json.loads(lab.kubectl("get", "pods", "-n", "gpuyard", "-o", "json"))["items"]


def metrics_token(lab):
    text = lab.kubectl(
        "get", "secret", "-n", "gpuyard", "gpuyard-agent-metrics", "-o", "jsonpath={.data.token}"
    )
    return base64.b64decode(text).decode()


def as_the_agent(lab, *arguments, input=None):
    """What the API server says to a token of the agent's pod. Nothing is stored."""
    (pod,) = agent_pods(lab)
    binding = ["--bound-object-kind=Pod", f"--bound-object-name={pod['metadata']['name']}"]
    token = lab.kubectl("create", "token", "gpuyard-agent", "-n", "gpuyard", *binding).strip()
    command = [lab.state / "kubectl", f"--token={token}", *arguments, "--dry-run=server"]
    return subprocess.run(command, input=input, capture_output=True, text=True).stderr


def test_install(lab, helm):
    lab.kubectl("taint", "node", "n3", "gpuyard.io/not-ready=true:NoSchedule")
    helm("install", "device-plugin")
    lab.create_pod(
        "limiter", PROBE, {"nvidia.com/gpu": 1}, {"gpuyard.io/model": "T4", "kubernetes.io/hostname": "n3"}
    )
    assert own_nodes(lab, "limiter") == {"nvidia0"}
    (pod,) = agent_pods(lab)
    assert (pod["spec"]["nodeName"], pod["spec"]["serviceAccountName"]) == ("n3", "gpuyard-agent")
    url = f"{pod['status']['podIP']}:9400/metrics"
    until(lambda: 'pod="limiter"' in lab.fetch("n3", f"--oauth2-bearer {metrics_token(lab)} {url}"))
    assert lab.fetch("n3", f"-o /dev/null -w '%{{http_code}}' {url}") == "401"

    lab.kubectl(
        "exec",
        "-n",
        "gpuyard",
        pod["metadata"]["name"],
        "--",
        "gpuyard",
        "gpu",
        "disable",
        "1",
        "--reason=fan",
    )
    until(lambda: lab.condition("n3", "GPUsHealthy").get("reason") == "Disabled")
    assert any(reason == "GPUUnhealthy" and message.endswith(": fan") for reason, message in lab.events("n3"))
    lab.kubectl("exec", "-n", "gpuyard", pod["metadata"]["name"], "--", "gpuyard", "gpu", "enable", "1")
    assert "not reported" not in lab.kubectl("logs", "-n", "gpuyard", pod["metadata"]["name"])


def test_upgrade_to_dra_under_a_running_pod(lab, helm):
    container, token = lab.container_of("limiter"), metrics_token(lab)
    helm("upgrade", "dra")
    assert metrics_token(lab) == token
    lab.create_claiming_pod("claimer", PROBE, "n3")
    assert own_nodes(lab, "claimer") == {"nvidia1"}
    assert list(lab.devices("n3")) == ["gpu-0000-05-00-0"]
    assert lab.container_of("limiter") == container


def test_an_agent_is_held_to_its_own_node(lab, helm):
    def patch(node, change):
        return as_the_agent(lab, "patch", "node", node, "--type=merge", "-p", json.dumps(change))

    def create_slice(node):
        (stored,) = lab.slices("n3")
        spec = {**stored["spec"], "nodeName": node, "pool": {**stored["spec"]["pool"], "name": node}}
        return as_the_agent(
            lab,
            "create",
            "--validate=false",
            "-f",
            "-",
            input=json.dumps({**stored, "metadata": {"name": "new"}, "spec": spec}),
        )

    label = {"metadata": {"labels": {"example.com/a": "b"}}}
    assert (patch("n3", label), create_slice("n3")) == ("", "")
    assert "only its own node" in patch("n1", label)
    assert "only its own node's slices" in create_slice("n1")
    assert "only its node's labels" in patch("n3", {"spec": {"unschedulable": True}})
    assert "only its node's labels" in patch(
        "n3", {"spec": {"taints": [{"key": "a", "effect": "NoExecute"}]}}
    )
    assert "Kubernetes' own labels" in patch(
        "n3", {"metadata": {"labels": {"node-role.kubernetes.io/control-plane": ""}}}
    )
    leases = ("-n", "kube-node-lease")
    until(lambda: "gpuyard.n3" in lab.kubectl("get", "leases", *leases))
    for lease in ("n1", "n3"):
        refusal = as_the_agent(lab, "patch", "lease", lease, *leases, "-p", json.dumps(label))
        assert "only its own node's load" in refusal
    rights = lab.kubectl("auth", "can-i", "--list", f"--as={ACCOUNT}")
    assert not [word for word in ("secrets", "pods", "*.*") if word in rights]


def test_the_guide_leads_to_a_job(lab, helm, tmp_path):
    lab.kubectl("delete", "pod/claimer", "resourceclaim/claimer")
    (tmp_path / "data").mkdir()
    (tmp_path / "data").chmod(0o777)
    volume = {
        "capacity": {"storage": "20Gi"},
        "accessModes": ["ReadWriteOncePod"],
        "hostPath": {"path": f"{tmp_path}/data"},
    }
    lab.create({"apiVersion": "v1", "kind": "PersistentVolume", "metadata": {"name": "data"}, "spec": volume})
    guide = Guide("kubernetes")
    changes = {
        "8750 &": "8750 > forwarded & trap 'kill $!' EXIT; until [ -s forwarded ]; do sleep 0.1; done",
        "nvidia-smi -L": "ls /dev/nvidia[0-9]",
    }
    script = guide.script("Run jobs on it", change={"debian:12-slim": "localhost/busybox:1"})
    variables = {
        "PATH": f"{GPUYARD.parent}:{LAB.folder}/bin:{os.environ['PATH']}",
        "KUBECONFIG": str(lab.state / "kubeconfig"),
        "HOME": str(tmp_path),
    }
    command = [lab.state / "in", "bash", "-c", script + guide.script("Submit", change=changes)]
    result = subprocess.run(command, cwd=tmp_path, env=os.environ | variables, capture_output=True, text=True)
    assert result.stdout.endswith("uid=4001(user1) gid=4001(user1) groups=4001(user1)\n/dev/nvidia1\n"), (
        result
    )


def test_the_server_maps_users_and_is_restored(lab, helm, tmp_path):
    (tmp_path / "shared").mkdir()
    (tmp_path / "config.toml").write_text(SERVER_CONFIG.format(shared=tmp_path / "shared"))
    helm("upgrade", "dra", "--set=server.enabled=true", f"--set-file=server.config={tmp_path}/config.toml")
    secret = lab.kubectl("get", "secret", "-n", "gpuyard", "gpuyard-server-tls", "-o", "json")
    (tmp_path / "ca.crt").write_bytes(base64.b64decode(json.loads(secret)["data"]["ca.crt"]))
    for account in ("admin", "stranger"):
        lab.kubectl("create", "serviceaccount", account)
    server = ["-n", "gpuyard", "deployment/gpuyard-server"]

    def sh(account, script, audience="gpuyard"):
        # The certificate names localhost, which is the pod's own in its network.
        pid = lab.on_node("n3", "pgrep -f 'gpuyard [s]erve'").strip()
        variables = {
            "GPUYARD_SERVER": "https://localhost:8750",
            "GPUYARD_TOKEN": lab.kubectl("create", "token", account, f"--audience={audience}").strip(),
            "SSL_CERT_FILE": str(tmp_path / "ca.crt"),
            "PATH": f"{GPUYARD.parent}:{os.environ['PATH']}",
        }
        command = [lab.state / "n3/in", "nsenter", "-t", pid, "-n", "sh", "-c", script]
        return subprocess.run(command, env=os.environ | variables, capture_output=True, text=True)

    result = sh("trainer", "gpuyard run -- sh -c 'id; ls /dev/nvidia[0-9]'")
    assert (
        result.stdout == "uid=4001(user1) gid=4001(user1) groups=4001(user1),5000(vision)\n/dev/nvidia1\n"
    ), result.stderr
    assert json.loads(sh("trainer", "gpuyard jobs --all --json").stdout)["jobs"][-1]["project"] == "vision"
    assert_refused(sh("stranger", "gpuyard jobs"), "default:stranger is not a user here")
    assert_refused(sh("trainer", "gpuyard jobs", audience="vault"), "--audience gpuyard")
    assert_refused(sh("admin", "gpuyard run true"), "root may not run jobs")
    assert_refused(sh("trainer", "gpuyard run --image other true"), "lets an image add groups")

    kubectl = [lab.state / "kubectl", "exec", "-i", *server, "--", "gpuyard"]
    backup = subprocess.run([*kubectl, "backup", "-"], input=b"", capture_output=True, check=True).stdout
    assert sh("trainer", "qsub -terse -h -b y true").stdout == "3\n"
    subprocess.run([*kubectl, "restore", "-"], input=backup, check=True)
    lab.kubectl("rollout", "restart", *server)
    lab.kubectl("rollout", "status", *server)
    assert (
        sh("trainer", "qstat; qsub -terse -h -b y true; gpuyard logs 1 | tail -n 1").stdout
        == "4\n/dev/nvidia1\n"
    )
    assert lab.kubectl("get", "pods,secrets,resourceclaims", "-n", "gpuyard-jobs", "-o", "name") == ""
    assert "Traceback" not in lab.kubectl("logs", *server)
    account = "--as=system:serviceaccount:gpuyard:gpuyard-server"
    assert not re.search("secrets|exec", lab.kubectl("auth", "can-i", "--list", "-n", "gpuyard", account))


def test_uninstall(lab, helm):
    lab.clear()
    helm("uninstall")
    until(lambda: not agent_pods(lab))
    kinds = "deviceclasses,clusterroles,clusterrolebindings,validatingadmissionpolicies,roles,configmaps"
    assert lab.kubectl("get", kinds, "-A", "-l", "app.kubernetes.io/name=gpuyard", "-o", "name") == ""
    subprocess.run(lab.agent_command("n3", "", "--withdraw"), check=True)
    node = lab.get("node", "n3")
    assert not [key for key in node["metadata"]["labels"] if re.search("gpuyard|feature|product|cuda", key)]
    assert ("GPUs" in json.dumps(node["status"]["conditions"]), lab.slices("n3")) == (False, [])
