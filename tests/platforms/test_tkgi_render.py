import json
import subprocess
from pathlib import Path

import pytest
import yaml

from tests.support.requirements import require_tool
from tests.tools.table import CONDA

TKGI = '\n[tkgi]\nhostname = "lab.example.com"\nplan = "small"\n'
MIXED = f"""
name = "lab"
platform = "tkgi"

[pools.general]
nodes = 3

[pools.train]
gpu = "A100-40GB"
gpus_per_node = 3
nodes = 2
max_nodes = 5
use = "containers"
{TKGI}"""
VGPU = 'gpu = "V100-32GB"\nuse = "vgpu"\nvgpu.types = { "V100D-8C" = 2 }'
GUEST_IMAGE = 'operator = { driver_repository = "registry.example.com/gpu", driver_version = "580.95.05-grid"'


def one_pool(cli, pool, tkgi="", nodes=2):
    cli.use(f'name = "lab"\nplatform = "tkgi"\n[pools.a]\nnodes = {nodes}\n{pool}{TKGI}{tkgi}')


def groups(files):
    return {
        each["name"]: each["vm_extension"]
        for each in json.loads(files["vm-extension.json"])["instance_groups"]
    }


def test_a_mixed_cluster(cli):
    cli.use(MIXED)
    assert [(each.warning, each.message[:20]) for each in cli.problems()] == [(True, "10de:20f1 is assumed")]
    files = cli.rendered()
    assert groups(files) == {
        "master": {"vmx_options": {"disk.enableUUID": "1"}},
        "worker-train": {
            "pci_passthroughs": [{"vendor_id": 4318, "device_id": 8433}] * 3,
            "vmx_options": {
                "disk.enableUUID": "1",
                "pciPassthru.use64bitMMIO": "TRUE",
                "pciPassthru.64bitMMIOSizeGB": 256,
            },
        },
    }
    assert yaml.safe_load(files["vm-extension.yaml"]) == json.loads(files["vm-extension.json"])
    assert files["vm-extension.yaml"].count("- vendor_id: 0x10de\n      device_id: 0x20f1\n") == 3
    profile = json.loads(files["compute-profile.json"])
    # A new name makes the next apply update every cluster that exists.
    assert profile["name"] == "lab-e0e0d48c"
    assert profile["parameters"]["cluster_customization"]["node_pools"] == [
        {
            "name": "general",
            "instances": 3,
            "max_worker_instances": 3,
            "node_labels": "gpuyard.io/pool=general",
        },
        {
            "name": "train",
            "instances": 2,
            "max_worker_instances": 5,
            "node_labels": "gpuyard.io/pool=train,gpuyard.io/pool-gpu=A100-40GB",
        },
    ]
    for words in (
        "needs 6 cards",
        "15 at max_nodes",
        "Vendor ID `10DE` and Device ID `20F1`",
        "18700403",
        "19193900",
    ):
        assert words in files["checklist.md"]


def test_the_example_has_zones_sizes_labels_and_taints(cli):
    cli.example("tkgi")
    cli.edit("nodes = 3\n", "nodes = 3\ndisk_gb = 64\n")
    cli.edit("present:NoSchedule", 'present:NoSchedule", "team:NoExecute')
    assert cli.problems() == []
    files = cli.rendered()
    parameters = json.loads(files["compute-profile.json"])["parameters"]
    cluster = {"GPU cluster": {"host_group": {"name": "gpu-hosts", "drs_rule": "MUST"}}}
    assert parameters["azs"] == [
        {
            "name": "gpu-az",
            "cpi": "0123456789abcdef0123",
            "cloud_properties": {"datacenters": [{"name": "Datacenter", "clusters": [cluster]}]},
        }
    ]
    train = parameters["cluster_customization"]["node_pools"][1]
    assert (train["az_names"], train["node_labels"]) == (
        ["gpu-az"],
        "team=research,gpuyard.io/pool=train,gpuyard.io/pool-gpu=A100",
    )
    assert train["node_taints"] == "nvidia.com/gpu=present:NoSchedule,team:NoExecute"
    assert (groups(files)["worker-train"]["cpu"], groups(files)["worker-train"]["ram"]) == (16, 196608)
    assert groups(files)["worker-general"] == {"disk": 65536, "vmx_options": {"disk.enableUUID": "1"}}
    values = yaml.safe_load(files["gpu-operator-values.yaml"])
    for tolerations in (
        values["daemonsets"]["tolerations"],
        values["node-feature-discovery"]["worker"]["tolerations"],
    ):
        assert [(each["key"], each["effect"]) for each in tolerations] == [
            ("nvidia.com/gpu", "NoSchedule"),
            ("team", "NoExecute"),
        ]


@pytest.mark.parametrize(
    ("gpu", "count", "mmio_gb"),
    [
        ("T4", 1, 32),
        ("V100-32GB", 1, 64),
        ("P40", 1, 64),
        ("A100-80GB", 1, 256),
        ("L40S", 2, 256),
        ("H200", 8, 4096),
    ],
)
def test_a_gpu_only_cluster_has_no_profile_and_twice_the_next_power_of_two(cli, gpu, count, mmio_gb):
    cli.use(MIXED)
    cli.rendered()
    one_pool(cli, f'gpu = "{gpu}"\ngpus_per_node = {count}')
    files = cli.rendered()
    assert groups(files)["worker"]["vmx_options"]["pciPassthru.64bitMMIOSizeGB"] == mmio_gb
    assert not Path("out/compute-profile.json").exists()
    assert "--num-nodes 2" in files["checklist.md"]


def test_the_listed_hosts_decide_the_ids(cli):
    one_pool(cli, 'gpu = "A100"', 'esxi.esx1 = { gpu = "10de:20b2", gpus = 2 }')
    assert cli.problems() == []
    assert groups(cli.rendered())["worker"]["pci_passthroughs"] == [
        {"vendor_id": 0x10DE, "device_id": 0x20B2}
    ]


@pytest.mark.parametrize(
    ("version", "kind", "key", "data"),
    [("v25.3.4", "ConfigMap", "configMapName", "data"), ("26.7.0", "Secret", "secretName", "stringData")],
)
def test_vgpus_with_their_image_and_licence(cli, version, kind, key, data):
    Path("t.tok").write_bytes(b"\xef\xbb\xbfdummy.licence.token\r\n")
    one_pool(
        cli,
        VGPU,
        f'pull_secrets = "registry"\n{GUEST_IMAGE}, licence_token = "t.tok", version = "{version}" }}',
    )
    files = cli.rendered()
    assert groups(files)["worker"]["vgpus"] == ["grid_v100d-8c"] * 2
    assert "pci_passthroughs" not in groups(files)["worker"]
    assert "needs 1 card " in files["checklist.md"]
    assert yaml.safe_load(files["gpu-operator-values.yaml"])["driver"] == {
        "enabled": True,
        "version": "580.95.05-grid",
        "kernelModuleType": "auto",
        "repository": "registry.example.com/gpu",
        "imagePullSecrets": ["registry"],
        "licensingConfig": {key: "licensing-config", "nlsEnabled": True},
    }
    licence = yaml.safe_load(files.pop("licence.yaml"))["items"][1]
    assert (licence["kind"], licence[data]["client_configuration_token.tok"]) == (kind, "dummy.licence.token")
    assert Path("out/licence.yaml").stat().st_mode & 0o777 == 0o600
    assert "dummy.licence" not in str(files)


@pytest.mark.parametrize(
    ("pool", "driver"),
    [
        ('gpu = "V100-32GB"', {"enabled": True, "version": "580.82.07", "kernelModuleType": "auto"}),
        (
            'gpu = "T4"\ndriver = { branch = 595, module = "open" }',
            {"enabled": True, "version": "595.91.07", "kernelModuleType": "open"},
        ),
        (
            'gpu = "T4"\ndriver.version = 580.10',
            {"enabled": True, "version": "580.10", "kernelModuleType": "auto"},
        ),
        ('gpu = "T4"\ndriver.source = "image"', {"enabled": False}),
    ],
)
def test_the_driver_suits_the_cards_and_pins(cli, pool, driver):
    one_pool(cli, pool)
    values = yaml.safe_load(cli.rendered()["gpu-operator-values.yaml"])
    assert values["driver"] == driver
    assert values["validator"]["plugin"]["env"] == [{"name": "WITH_WORKLOAD", "value": "false"}]
    assert {each["name"]: each["value"] for each in values["toolkit"]["env"]} == {
        "CONTAINERD_CONFIG": "/var/vcap/jobs/containerd/config/config.toml",
        "CONTAINERD_SOCKET": "/var/vcap/sys/run/containerd/containerd.sock",
        "CONTAINERD_RUNTIME_CLASS": "nvidia",
        "CONTAINERD_SET_AS_DEFAULT": "true",
    }


@pytest.mark.parametrize("tag", ["1234e56", "0.10", "y"])
def test_helm_reads_the_values_for_gpuyards_own_chart_as_they_are_meant(cli, tag):
    helm = require_tool(CONDA) / "bin/helm"
    one_pool(
        cli,
        'gpu = "10de:1eb8"',
        f'chart = "gpuyard"\nagent_image = "registry.example.com:5000/gpuyard:{tag}"\npull_secrets = "pull"',
    )
    assert "gpu-operator-values.yaml" not in cli.rendered()
    Path("echo/templates").mkdir(parents=True)
    Path("echo/Chart.yaml").write_text("apiVersion: v2\nname: echo\nversion: 1.0.0")
    Path("echo/templates/values.yaml").write_text("{{ toJson .Values }}")
    output = subprocess.check_output(
        [helm, "template", "echo", "--values", "out/gpuyard-values.yaml"], text=True
    )
    values = json.loads(output.strip().splitlines()[-1])
    assert values["image"] == {"repository": "registry.example.com:5000/gpuyard", "tag": tag}
    assert (values["kubeletDir"], values["imagePullSecrets"]) == (
        "/var/vcap/data/kubelet",
        [{"name": "pull"}],
    )


@pytest.mark.parametrize(
    ("pool", "tkgi", "key", "words"),
    [
        ('gpu = "V100"', "", "pools.a.gpu", "V100-16GB or V100-32GB"),
        ('gpu = "RTX 4090"', "", "pools.a.tkgi.mmio_gb", "is missing"),
        ('gpu = "V100-32GB"\ntkgi.mmio_gb = 32', "", "pools.a.tkgi.mmio_gb", "power on 64"),
        ('gpu = "T4"\ntaints = "a=b:NoSchedule"', "", "pools.a.taints", "without taints"),
        ('gpu = "T4"\nzones = "gpu"', "", "pools.a.zones", "[tkgi.zones.gpu]"),
        ('gpu = "10de:740f"\ntkgi.mmio_gb = 48', "", "pools.a.tkgi.mmio_gb", "power of two"),
        ('gpu = "1002:740f"', "", "pools.a.gpu", "only NVIDIA's"),
        ('gpu = "K80"', "", "tkgi.operator", "R470"),
        ('gpu = "V100-32GB"\ndriver.cuda = 13', "", "pools.a.driver.cuda", "12.9 or earlier"),
        ('gpu = "V100-32GB"', 'operator.driver_version = "595.91.07"', "tkgi.operator", "has dropped V100"),
        (
            'gpu = "T4"\n[pools.b]\nnodes = 1\ngpu = "V100-32GB"\n[pools.c]\nnodes = 1\ngpu = "10de:2901"',
            "",
            "tkgi.operator",
            "no driver serves",
        ),
        (
            'gpu = "T4"\ndriver.branch = 570\n[pools.b]\nnodes = 1\ngpu = "L4"\ndriver.branch = 580',
            "",
            "tkgi.operator",
            "570 and 580",
        ),
        (
            'gpu = "A100"',
            'esxi = { e = { gpu = "10de:20f1", gpus = 1 }, f = { gpu = "10de:20b0", gpus = 1 } }',
            "pools.a.nodes",
            "have 1",
        ),
        ('gpu = "T4"', 'version = "1.19.2"', "tkgi.version", "TKGI 1.20"),
        ('gpu = "T4"', 'vcenter = "7.0.2"', "tkgi.vcenter", "Update 3"),
        ('gpu = "T4"', "vcenter_build = 18700402", "tkgi.vcenter_build", "18700403"),
        (
            'gpu = "T4"',
            'esxi.e = { gpu = "T4", gpus = 2, build = 18644231 }',
            "tkgi.esxi.e.build",
            "19193900",
        ),
        ('gpu = "T4"', 'esxi.e = { gpu = "T4", gpus = 2, bild = 1 }', "tkgi.esxi.e.bild", "build"),
        (
            'gpu = "T4"',
            'esxi.e = { gpu = "T4", gpus = 1 }',
            "pools.a.nodes",
            "needs 2 cards, and the ESXi hosts have 1",
        ),
        ('gpu = "T4"', 'esxi.e = { gpu = "T4", gpus = 2, use = "vgpu" }', "pools.a.gpu", '"passthrough"'),
        (
            'gpu = "T4"\ngpus_per_node = 3',
            'esxi = { e = { gpu = "T4", gpus = 4 }, f = { gpu = "T4", gpus = 2 } }',
            "pools.a.nodes",
            "2 sets of 3 cards in one host, and the ESXi hosts have 1",
        ),
        (
            'gpu = "T4"\ngpus_per_node = 17',
            'esxi.e = { gpu = "T4", gpus = 40, version = "7.0.3" }',
            "pools.a.gpus_per_node",
            "at most 16",
        ),
        (VGPU, 'operator.driver_repository = "r/gpu"', "tkgi.operator.driver_version", "guest driver"),
        (VGPU.replace("8C", "2B"), GUEST_IMAGE + " }", "pools.a.vgpu.types.V100D-2B", "V100D-2C"),
        (VGPU.replace("2 }", '2, "V100D-4C" = 1 }'), GUEST_IMAGE + " }", "pools.a.vgpu.types", "one type"),
        (VGPU, GUEST_IMAGE + ', licence_token = "absent" }', "tkgi.operator.licence_token", "No such file"),
        ('gpu = "T4"', 'operator.version = "24.6.2"', "tkgi.operator.version", "v25.3.0 or later"),
        (
            'gpu = "T4"',
            'chart = "gpuyard"\nagent_image = "r:5000/gpuyard"',
            "tkgi.agent_image",
            "repository:tag",
        ),
        ('gpu = "T4"', 'network_profile = "--help"', "tkgi.network_profile", "no dash"),
    ],
)
def test_rule(cli, pool, tkgi, key, words):
    one_pool(cli, pool, tkgi)
    cli.has_error(key, words)


def test_pools_share_the_hosts_cards_and_growth_beyond_them_is_a_warning(cli):
    one_pool(
        cli,
        'gpu = "T4"\n[pools.b]\ngpu = "T4"\nnodes = 2\nmax_nodes = 3',
        'esxi.e = { gpu = "T4", gpus = 4 }',
    )
    (problem,) = cli.problems()
    assert (problem.key, problem.warning) == ("pools.b.max_nodes", True)
    assert "the pools a and b need 5 cards, and the ESXi hosts have 4" in problem.message
