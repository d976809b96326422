"""The Helm chart as `gpuyard up` installs it: the agent and the server, each under its own account."""

import base64
import json
import re
import subprocess

import pytest

from gpuyard.common.errors import RefusedError
from gpuyard.deploy import queue
from tests.lab.installation import URL, Installation
from tests.lab.probe import PROBE, own_nodes
from tests.support import image
from tests.support.guides import Guide
from tests.support.waiting import until
from tests.support.yard import assert_refused
from tests.tools.table import LAB

pytestmark = pytest.mark.xdist_group("one lab at a time")

ACCOUNT = "system:serviceaccount:gpuyard:gpuyard-agent"
SERVER = ("-n", "gpuyard", "deployment/gpuyard-server")


@pytest.fixture(scope="module")
def installation(lab, built_image, tmp_path_factory):
    made = Installation(lab, tmp_path_factory.mktemp("chart"), built_image.archive())
    yield made
    made.close()
    lab.clear()


@pytest.fixture
def up(installation, in_lab_network, monkeypatch):
    monkeypatch.delenv("GPUYARD_HOME")
    for name, value in installation.variables.items():
        monkeypatch.setenv(name, value)
    return installation


def agent_pods(lab):
    selector = "--selector=app.kubernetes.io/component=agent"
    return json.loads(lab.kubectl("get", "pods", "-n", "gpuyard", selector, "-o", "json"))["items"]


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


def test_install(lab, up):
    lab.kubectl("taint", "node", "n3", "gpuyard.io/not-ready=true:NoSchedule")
    spec, site = up.spec("device-plugin"), up.site()
    changes = queue.plan(spec, site)
    assert re.search(r"Give jobs .*/media", changes[2])
    assert "scratch" not in changes[2]
    assert changes[3:] == ["Let n3 and n2 take jobs", "Log you in to the queue, where your jobs run as user2"]
    installed = queue.install(spec, site, print)
    assert (installed.url, "GPUs on 2 nodes." in installed.lines[-2]) == (URL, True)
    assert queue.plan(spec, site) == []
    queue.install(spec, site, print)
    assert up.history() == ["deployed"]
    assert queue.connection(spec).request("GET", "/v1/users")["users"][0]["logins"] == 1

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


def test_an_interrupted_upgrade_resumes_under_a_pod_and_a_job(lab, up, monkeypatch):
    container, token = lab.container_of("limiter"), metrics_token(lab)
    script = "id >> runs; until [ -e done ]; do sleep 0.1; done; echo ended"
    job = up.out(f"echo '{script}' | qsub -terse -cwd -o out.log").strip()
    until((up.shared / "runs").exists)
    never_ready = ("--reuse-values", "--wait", "--set=server.nodeSelector.no=such")
    with subprocess.Popen(
        up.helm("upgrade", "gpuyard", up.out("gpuyard chart").strip(), *never_ready)
    ) as helm:
        until(lambda: up.history()[-1] == "pending-upgrade")
        helm.kill()
    monkeypatch.setattr("gpuyard.deploy.helm._LONGEST_PENDING_S", 0)
    ctr = f"{LAB.folder}/bin/ctr -a /run/containerd/containerd.sock -n k8s.io"
    lab.on_node("n3", f"{ctr} images tag {image.NAME}:{image.TAG} {image.NAME}:newer")
    spec, site = up.spec("dra"), up.site("newer")
    assert "image.tag: lab -> newer; pools.train.agent.mode: none -> dra" in queue.plan(spec, site)[0]
    queue.install(spec, site, print)

    assert set(lab.kubectl("get", "pods", "-n", "gpuyard", "-o", "jsonpath={..image}").split()) >= {
        f"{image.NAME}:newer"
    }
    up.out(f"touch done; gpuyard wait {job}")
    assert up.out("cat runs out.log") == "uid=4002(user2) gid=4002(4002) groups=4002(4002)\nended\n"
    assert metrics_token(lab) == token
    lab.create_claiming_pod("claimer", PROBE, "n3")
    assert own_nodes(lab, "claimer") == {"nvidia1"}
    assert list(lab.devices("n3")) == ["gpu-0000-05-00-0"]
    assert lab.container_of("limiter") == container


def test_changes_that_would_lose_files_are_refused(up):
    with pytest.raises(RefusedError, match="n3 has the queue's database"):
        queue.plan(up.spec(), up.site("newer", ["n2"]))
    with pytest.raises(RefusedError, match="jobs have /media, which is not mounted"):
        queue.plan(up.spec(), up.site("newer", ["n3", "n2", "n1"]))


def test_an_agent_is_held_to_its_own_node(lab, up):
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
    for name in ("gpuyard.n1", "n3"):
        lease = {"apiVersion": "coordination.k8s.io/v1", "kind": "Lease", "metadata": {"name": name}}
        refusal = as_the_agent(lab, "create", *leases, "--validate=false", "-f", "-", input=json.dumps(lease))
        assert "only its own node's load" in refusal
    rights = lab.kubectl("auth", "can-i", "--list", f"--as={ACCOUNT}")
    assert not [word for word in ("secrets", "pods", "*.*") if word in rights]


def test_a_colleague_on_a_laptop(lab, up, tmp_path):
    """The laptop's /media is its own, and has the path of a folder that the hosts share."""
    lab.kubectl("delete", "pod/claimer", "resourceclaim/claimer")
    (tmp_path / "job.sh").write_text("#!/bin/sh\nid -u; cat input; ls /dev/nvidia[0-9]\n")
    result = up.sh(
        f"""cd /; umount /media; mount -t tmpfs laptop /media
        mkdir /media/project; cd /media/project; echo mine > input
        {up.out("gpuyard admit user3")}
        eval "$(gpuyard slurm-commands {tmp_path}/slurm)"
        sbatch --quiet --wait --gpus=1 -o out.log {tmp_path}/job.sh; cat out.log""",
        XDG_CONFIG_HOME=str(tmp_path),
    )
    assert result.stdout.endswith("70000\nmine\n/dev/nvidia1\n"), result.stderr
    assert not (up.shared / "project").exists()
    assert_refused(
        up.sh("gpuyard run --image other true", XDG_CONFIG_HOME=str(tmp_path)), "lets an image add groups"
    )
    assert_refused(up.sh("gpuyard backup -", XDG_CONFIG_HOME=str(tmp_path)), "whoever ran `gpuyard up`")
    up.out("gpuyard revoke user3")
    assert_refused(up.sh("gpuyard jobs", XDG_CONFIG_HOME=str(tmp_path)), "revoked")


def test_the_server_maps_users_and_is_restored(lab, up, tmp_path):
    secret = lab.kubectl("get", "secret", "-n", "gpuyard", "gpuyard-server-tls", "-o", "json")
    (tmp_path / "ca.crt").write_bytes(base64.b64decode(json.loads(secret)["data"]["ca.crt"]))
    for account in ("admin", "stranger", "trainer"):
        lab.kubectl("create", "serviceaccount", account)

    def sh(account, script, audience="gpuyard"):
        token = lab.kubectl("create", "token", account, f"--audience={audience}").strip()
        return up.sh(script, GPUYARD_SERVER=URL, GPUYARD_TOKEN=token, SSL_CERT_FILE=str(tmp_path / "ca.crt"))

    result = sh("trainer", "gpuyard run -- id")
    assert result.stdout == "uid=4001(user1) gid=4001(user1) groups=4001(user1),5000(vision)\n", result.stderr
    assert json.loads(sh("trainer", "gpuyard jobs --all --json").stdout)["jobs"][-1]["project"] == "vision"
    assert_refused(sh("stranger", "gpuyard jobs"), "default:stranger is not a user here")
    assert_refused(sh("trainer", "gpuyard jobs", audience="vault"), "--audience gpuyard")
    assert_refused(sh("admin", "gpuyard run true"), "root may not run jobs")

    assert up.out("gpuyard backup jobs.db; qsub -terse -h -b y true; gpuyard restore jobs.db") == "4\n"
    assert up.out("qstat; qsub -terse -h -b y true; gpuyard logs 3 | cut -d' ' -f1") == "5\nuid=4001(user1)\n"
    assert lab.kubectl("get", "pods,secrets,resourceclaims", "-n", "gpuyard-jobs", "-o", "name") == ""
    assert "Traceback" not in lab.kubectl("logs", *SERVER)
    account = "--as=system:serviceaccount:gpuyard:gpuyard-server"
    assert not re.search("secrets|exec", lab.kubectl("auth", "can-i", "--list", "-n", "gpuyard", account))
    lab.kubectl("delete", "serviceaccounts", "admin", "stranger", "trainer")


def test_removal(lab, up):
    lab.clear()
    spec, site = up.spec(), up.site()
    queue.remove(spec, site, print)
    assert (queue.plan_removal(spec, site), queue.connection(spec)) == ([], None)
    (backup,) = (up.folder / "state/gpuyard/backups").iterdir()
    assert backup.stat().st_mode & 0o777 == 0o600
    restored = up.sh(f"gpuyard restore {backup}", GPUYARD_HOME=str(up.folder / "restored"))
    assert restored.returncode == 0, restored.stderr
    assert "gpuyard-queue" not in lab.on_node("n3", "ls /var/lib")
    assert_nothing_is_left(lab)


def assert_nothing_is_left(lab):
    until(lambda: not agent_pods(lab))
    kinds = "deviceclasses,clusterroles,clusterrolebindings,validatingadmissionpolicies,roles,configmaps"
    assert lab.kubectl("get", kinds, "-A", "-l", "app.kubernetes.io/name=gpuyard", "-o", "name") == ""
    subprocess.run(lab.agent_command("n3", "", "--withdraw"), check=True)
    node = lab.get("node", "n3")
    assert not [key for key in node["metadata"]["labels"] if re.search("gpuyard|feature|product|cuda", key)]
    assert ("GPUs" in json.dumps(node["status"]["conditions"]), lab.slices("n3")) == (False, [])


@pytest.mark.slow
def test_the_guides_own_helm_release_leads_to_a_job(lab, up, tmp_path):
    environment = up.spec().queue.chart["extraEnv"]
    values = {
        "image": {"repository": image.NAME, "tag": image.TAG},
        "nodeSelector": {"kubernetes.io/hostname": "n3"},
        "extraEnv": environment,
        "server": {"extraEnv": environment[1:], "nodeSelector": {"kubernetes.io/hostname": "n3"}},
    }
    install = up.helm(
        "install", "gpuyard", up.out("gpuyard chart").strip(), "--create-namespace", "--wait", "-f-"
    )
    subprocess.run(install, input=json.dumps(values), text=True, check=True)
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
        "nvidia-smi -L": "ls /dev/nvidia[0-9] | wc -l",
    }
    script = guide.script("Run jobs on it", change={"debian:12-slim": "localhost/busybox:1"})
    (tmp_path / "guide.sh").write_text(script + guide.script("Submit", change=changes))
    output = up.out(f"cd {tmp_path}; bash guide.sh", KUBECONFIG=str(lab.state / "kubeconfig"))
    assert output.endswith("uid=4001(user1) gid=4001(user1) groups=4001(user1)\n1\n")
    with pytest.raises(RefusedError, match="that `up` did not make"):
        queue.plan(up.spec(), up.site())
    subprocess.run(up.helm("uninstall", "gpuyard"), check=True)
    assert_nothing_is_left(lab)
    # Helm keeps the jobs' database, which the next installation would take over.
    lab.kubectl("delete", "pvc/gpuyard-server", "pv/data", "-n", "gpuyard")
