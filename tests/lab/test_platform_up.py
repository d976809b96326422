"""GKE, TKE and TKGI from an empty account and back. Each is a stand-in whose cluster is the lab."""

import base64
import json
import re
import subprocess
import time
from contextlib import suppress
from pathlib import Path

import pytest
import yaml

from gpuyard.bundle.oci import write_image
from gpuyard.bundle.own_images import BASE_IMAGE
from tests.cluster.conftest import _room_tools, bundle  # noqa: F401
from tests.lab.cloud_controller import ADDRESS, PROVISIONER, CloudController
from tests.platforms import accounts
from tests.platforms.empty_accounts import POOLS, spec_text
from tests.platforms.lifecycle import Administrator, live_through_it
from tests.support.image import stand_in_base
from tests.support.waiting import until
from tests.tools.table import LAB

pytestmark = [pytest.mark.slow, pytest.mark.xdist_group("one lab at a time"), pytest.mark.timeout(3000)]

NODES = {"old": "n1", "new": "n2", "system": "n3", "general": "n3"}
QUEUE = f"""
[queue.settings.kubernetes]
cpus_per_slot = 0.25
{{more}}
[queue.chart.server]
extraEnv = [
    {{{{ name = "KUBERNETES_SERVICE_HOST", value = "{ADDRESS}" }}}},
    {{{{ name = "KUBERNETES_SERVICE_PORT", value = "6443" }}}},
]
"""
DEFAULT_CLASS = {
    "apiVersion": "storage.k8s.io/v1",
    "kind": "StorageClass",
    "metadata": {"name": "standard", "annotations": {"storageclass.kubernetes.io/is-default-class": "true"}},
    "provisioner": PROVISIONER,
}


@pytest.fixture(scope="module")
def public_image(lab, tmp_path_factory):
    """The nodes have the public image that the store and the jobs run, and not gpuyard's."""
    archive = tmp_path_factory.mktemp("base") / "base.tar"
    write_image(archive, re.sub(":[^:]*@", "@", BASE_IMAGE), stand_in_base())
    for node in ("n1", "n2", "n3"):
        lab.import_image(node, archive)


@pytest.fixture
def live(lab, public_image, in_lab_network, bundle, tmp_path):  # noqa: F811
    controllers = []

    def run(platform, service, specs, machines, contents, variables, gpus="gpu=1,gpu_type=t4"):
        if platform != "tkgi":
            lab.create(DEFAULT_CLASS)
        controllers.append(cloud := CloudController(lab, tmp_path, machines))
        until(lambda: not lab.kubectl("get", "nodes", "-o", "name"))
        addresses = [(ADDRESS, 6443), (ADDRESS, 8750), ("127.0.0.1", getattr(service, "port", 0))]
        user = Administrator(tmp_path, bundle, addresses, variables)
        try:
            return live_through_it(
                user, specs, ("n1", "n2"), lambda: sorted([*contents(), *cloud.disks, *cloud.balancers]), gpus
            )
        except BaseException:
            print(
                lab.kubectl("get", "nodes,pods,pvc,pv,services,events", "-A", "-o", "wide"),
                *cloud.crashes[:2],
            )
            raise

    yield run
    for cloud in controllers:
        cloud.close()
    lab.kubectl("delete", "nodes,storageclasses", "--all")
    for node in ("n1", "n2", "n3"):
        lab.restart_kubelet(node)
    until(lambda: lab.kubectl("get", "nodes", "--no-headers").count(" Ready") == 3)
    assert [each for cloud in controllers for each in cloud.crashes] == []


def specs_of(platform, service, *steps, settings=""):
    """Each GPU pool has a taint of its own, which the queue learns only from the spec."""

    def keys(name):
        return "" if name == "general" else f'{POOLS[platform]}\ntaints = ["{name}=yes:NoSchedule"]'

    more = QUEUE.format(more=settings)
    return [spec_text(platform, service, {name: keys(name) for name in step.split()}, more) for step in steps]


def test_gke(lab, live, tmp_path, monkeypatch):
    from tests.platforms.services import google as module
    from tests.platforms.services.google_project import GoogleProject

    monkeypatch.setattr(module, "OPERATION_S", 0)
    google = GoogleProject(time.time)
    google.endpoint = f"{ADDRESS}:6443"
    google.authority = base64.b64encode((lab.state / "pki/tls.crt").read_bytes()).decode()
    google.access_token = yaml.safe_load((lab.state / "kubeconfig").read_text())["users"][0]["user"]["token"]
    google.nodes_of = lambda pool, zone: [NODES[pool]] * google.sizes[pool][zone]

    def machines():
        found = {}
        for name, pool in list(google.pools.items()):
            config, labels = pool["config"], {"cloud.google.com/gke-nodepool": name}
            for cards in config["accelerators"]:
                labels["cloud.google.com/gke-accelerator"] = cards["acceleratorType"]
            taints = [each | {"effect": "NoSchedule"} for each in config["taints"]]
            if any(google.sizes.get(name, {}).values()):
                found[NODES[name]] = config["labels"] | labels, taints, len(config["accelerators"])
        return found

    # GKE's device plugin mounts the driver there.
    (driver := tmp_path / "driver").mkdir()
    source = Path(__file__).parents[1] / "support/cuda_stand_in.c"
    subprocess.run(["gcc", "-shared", "-fPIC", "-o", driver / "libcuda.so.1", source], check=True)
    mount = f'volumes = [{{ path = "/usr/local/nvidia/lib64", host_path = "{driver}" }}]'
    variables = {"GOOGLE_APPLICATION_CREDENTIALS": str(accounts.google_key(tmp_path, google))}
    try:
        said = live(
            "gke",
            google,
            specs_of("gke", google, "old", "new", settings=mount),
            machines,
            google.contents,
            variables,
        )
    finally:
        google.close()
    assert "n2: a test kernel gave the right result on 1 of its GPUs" in said
    assert google.crashes == []


def test_tke(lab, live):
    from tests.platforms.services.tencent_account import TencentAccount

    tke = TencentAccount(time.time)
    tke.create_s = tke.install_s = 0
    tke.kubeconfig = (lab.state / "kubeconfig").read_text()
    tke.address_in = lambda pool: NODES[tke.pools[pool]["Name"]]

    def machines():
        return {
            NODES[pool["Name"]]: (
                {each["Name"]: each["Value"] for each in pool["Labels"]},
                [{name.lower(): value for name, value in each.items()} for each in pool.get("Taints", ())],
                int(pool["Name"] != "system"),
            )
            for key, pool in list(tke.pools.items())
            if "Labels" in pool and tke.members(key)
        }

    variables = {"TENCENTCLOUD_SECRET_ID": "dummy-id", "TENCENTCLOUD_SECRET_KEY": "dummy-key"}
    try:
        said = live("tke", tke, specs_of("tke", tke, "old", "new"), machines, tke.contents, variables)
    finally:
        tke.close()
    assert "no test kernel could run there: libcuda.so.1 can't be loaded" in said
    assert tke.crashes == []


def test_tkgi(lab, live, tmp_path):
    (programs := tmp_path / "bin").mkdir()
    tkgi = accounts.Programs(programs)
    tkgi.set(credentials=(lab.state / "kubeconfig").read_text())
    (programs / "kubectl").unlink()
    (programs / "kubectl").symlink_to(LAB.folder / "bin/kubectl")
    workers = {}

    def machines():
        nonlocal workers
        # `tkgi` may be writing the file just now.
        with suppress(ValueError):
            state = json.loads(tkgi.path.read_text())
            profile = state["cluster"] and state["profiles"][state["cluster"]["profile"]]
            pools = profile["parameters"]["cluster_customization"]["node_pools"] if profile else ()
            workers = {NODES[each["name"]]: worker(each) for each in pools}
        return workers

    def worker(pool):
        labels = dict(each.split("=") for each in pool["node_labels"].split(","))
        if not (taint := pool.get("node_taints")):
            return labels, [], 0
        # The GPU Operator's labels.
        labels |= {"nvidia.com/gpu.product": "Tesla-T4", "nvidia.com/gpu.count": "1"}
        return labels, [dict(zip(("key", "value", "effect"), re.split("[=:]", taint), strict=True))], 1

    # TKGI can't add a pool and delete another in one update.
    specs = specs_of("tkgi", None, "general old", "general old new", "general new")
    variables = {"PATH": str(programs), "STAND_IN_STATE": str(tkgi.path)}
    live(
        "tkgi",
        None,
        specs,
        machines,
        lambda: [*tkgi["profiles"], *["cluster"] * bool(tkgi["cluster"])],
        variables,
    )
    assert tkgi["release"]["name"] == "gpu-operator"
