import json
import os
import pty
import sys
import tomllib
from pathlib import Path

import pytest
from google.cloud import compute_v1, container_v1

from gpuyard.platforms.google import service
from tests.platforms.services.google import parsed

IMAGE = 'image = "own"\n'


def use_example(cli, google, platform):
    endpoints = ["compute_endpoint", "endpoint"][: 1 + (platform == "gke")]
    cli.example(platform, "".join(f'{key} = "{google.url}"\n' for key in endpoints))


def test_gkes_files(cli):
    cli.example("gke")
    files = {name: json.loads(text) for name, text in cli.rendered().items()}
    train = parsed(container_v1.CreateNodePoolRequest, files["node-pool-train.json"])["nodePool"]
    assert (train["config"]["machineType"], train["initialNodeCount"]) == ("a2-highgpu-2g", 1)
    assert (train["autoscaling"]["minNodeCount"], train["autoscaling"]["maxNodeCount"]) == (1, 3)
    assert train["config"]["accelerators"] == [
        {
            "acceleratorType": "nvidia-tesla-a100",
            "acceleratorCount": "2",
            "gpuPartitionSize": "3g.20gb",
            "gpuDriverInstallationConfig": {"gpuDriverVersion": "LATEST"},
        }
    ]
    config = parsed(container_v1.CreateNodePoolRequest, files["node-pool-notebooks.json"])["nodePool"][
        "config"
    ]
    assert config["accelerators"][0]["gpuSharingConfig"] == {
        "gpuSharingStrategy": "TIME_SHARING",
        "maxSharedClientsPerGpu": "4",
    }
    assert config["taints"] == [{"key": "use", "value": "notebooks", "effect": "NO_SCHEDULE"}]
    assert "https://www.googleapis.com/auth/devstorage.read_only" in config["oauthScopes"]
    resource = files["main.tf.json"]["resource"]["google_container_node_pool"]["train"]
    assert (resource["autoscaling"], resource["depends_on"]) == (
        {"min_node_count": 1, "max_node_count": 3, "location_policy": "ANY"},
        ["google_container_node_pool.general"],
    )
    assert resource["lifecycle"] == {"ignore_changes": ["initial_node_count"]}
    assert resource["node_config"]["guest_accelerator"][0]["gpu_partition_size"] == "3g.20gb"


@pytest.mark.parametrize("fault", ["throttle", "lose", "drop", "hang"])
def test_node_pools_are_made_once_and_those_without_gpus_first(cli, google, monkeypatch, fault):
    monkeypatch.setattr(service, "REQUEST_TIMEOUT_S", 1)
    use_example(cli, google, "gke")
    google.faults |= {"create_pool": [None, fault], "pool_operation": ["lose"] * 5}
    assert cli.outcomes() == dict.fromkeys(["general", "train", "notebooks"], "done")
    assert (list(google.pools), google.calls["create_pool"]) == (["general", "train", "notebooks"], 3)
    assert google.sizes["train"] == {"us-central1-a": 1, "us-central1-c": 1}
    assert cli.changes() == []


def test_a_node_pools_life(cli, google):
    use_example(cli, google, "gke")
    cli.succeeds("apply", "--yes")
    google.sizes["train"]["us-central1-c"] = 3
    assert cli.changes() == []
    cli.edit("nodes = 1\n", "nodes = 3\n")
    cli.edit("use=notebooks:NoSchedule", "use=notebooks:NoExecute")
    cli.edit('team = "research"', 'tier = "gold"')
    assert cli.outcomes("--pool", "notebooks") == {"notebooks": "done"}
    assert google.sizes["notebooks"] == {"us-central1-a": 3}
    assert [each["effect"] for each in google.pools["notebooks"]["config"]["taints"]] == [
        "NO_EXECUTE",
        "NO_SCHEDULE",
    ]
    assert (cli.outcomes(), google.pools["train"]["config"]["labels"]) == (
        {"train": "done"},
        {"tier": "gold", "gpuyard.io/pool": "train", "gpuyard.io/pool-gpu": "A100-40GB"},
    )
    cli.edit("max_nodes = 6", "")
    assert (cli.outcomes(), google.pools["train"]["autoscaling"]["enabled"]) == (
        {"train": "held: it needs --shrink"},
        True,
    )
    assert (cli.outcomes("--shrink"), set(google.sizes["train"].values()), cli.changes()) == (
        {"train": "done"},
        {1},
        [],
    )
    cli.edit("3g.20gb", "1g.5gb")
    cli.fails("apply", "--yes", saying="(mig.profiles: 3g.20gb -> 1g.5gb) can't be changed in place")
    cli.edit("[pools.train]", "[pools.small]")
    google.out_of_stock = {"small"}
    outcomes = cli.outcomes("--prune")
    assert outcomes["small"].startswith("failed: GKE failed: GCE_STOCKOUT")
    assert "choose other zones" in outcomes["small"]
    assert outcomes["train"] == "skipped: an earlier change was not made"
    google.out_of_stock = set()
    assert cli.outcomes() == {"small": "held: it needs --reinstall", "train": "held: it needs --prune"}
    assert cli.outcomes("--reinstall")["small"] == "done"
    google.pools["default-pool"] = {
        **google.pools["general"],
        "name": "default-pool",
        "config": {"machineType": "e2-medium"},
    }
    assert cli.outcomes() == {"train": "held: it needs --prune"}
    assert (cli.outcomes("--prune"), "train" in google.pools) == ({"train": "done"}, False)
    cli.edit("[pools.general]", "[pools.default-pool]")
    cli.fails("plan", saying="the spec did not make")


def test_apply_asks_on_a_terminal(cli, google):
    use_example(cli, google, "gke")
    keyboard, terminal = pty.openpty()
    os.write(keyboard, b"n\n")
    with cli.start("apply", stdin=terminal) as process:
        output = process.stdout.read()
    os.close(keyboard)
    os.close(terminal)
    assert output.index("Create the node pool: 2 x a2-highgpu-2g") < output.index("Make 3 changes? [y/N]")
    assert (process.returncode, google.pools) == (1, {})


def test_gces_files_and_the_spec_that_prepares_its_instances(cli):
    cli.example("gce")
    files = cli.rendered()
    test = parsed(compute_v1.Instance, json.loads(files["instance-lab-test-1.json"]))
    assert test["machineType"] == "zones/us-central1-a/machineTypes/n1-standard-16"
    assert test["guestAccelerators"] == [
        {"acceleratorType": "zones/us-central1-a/acceleratorTypes/nvidia-tesla-t4", "acceleratorCount": 2}
    ]
    assert (test["scheduling"]["onHostMaintenance"], test["scheduling"]["provisioningModel"]) == (
        "TERMINATE",
        "SPOT",
    )
    serve = parsed(compute_v1.Instance, json.loads(files["instance-lab-serve-2.json"]))
    assert (serve["machineType"], serve["guestAccelerators"]) == (
        "zones/us-central1-b/machineTypes/g2-standard-4",
        [],
    )
    assert serve["disks"][0]["initializeParams"]["sourceImage"] == "global/images/family/lab-debian-12"
    assert cli.succeeds("check", "out/hosts.toml").stdout == "out/hosts.toml is valid: 2 pools, 3 hosts.\n"
    resources = json.loads(files["main.tf.json"])["resource"]["google_compute_instance"]
    assert [name for name, each in resources.items() if "lifecycle" in each] == ["lab-test-1"]
    hosts = tomllib.loads(files["hosts.toml"])
    assert (hosts["ssh"], hosts["pools"]["serve"]["driver"]) == (
        {"user": "admin", "config": "ssh_config"},
        {"branch": 580},
    )
    assert hosts["pools"]["test"]["hosts"] == ["lab-test-1.us-central1-a.c.example-project.internal"]
    assert (
        "accessConfigs" in files["instance-lab-test-1.json"],
        test["disks"][0]["initializeParams"]["diskSizeGb"],
    ) == (False, "100")
    assert (
        "start-iap-tunnel lab-test-1 %p --listen-on-stdin --project=example-project --zone=us-central1-a"
        in files["ssh_config"]
    )
    cli.edit("[gce]", "[gce]\npublic_ip = true")
    files = cli.rendered()
    assert ('["lab-test-1.us-central1-a.example-project"]' in files["hosts.toml"], "ssh_config" in files) == (
        True,
        False,
    )


def test_users_text_is_no_template_to_terraform(cli):
    cli.example("gce", 'network = "${file(\\"/etc/passwd\\")}%{if}"')
    assert 'global/networks/$${file(\\"/etc/passwd\\")}%%{if}' in cli.rendered()["main.tf.json"]


def test_instances_fail_one_by_one_and_none_is_made_twice(cli, google):
    use_example(cli, google, "gce")
    google.faults["insert"], google.out_of_stock = ["drop", "throttle", "lose"], {"us-central1-b"}
    cli.edit('["us-central1-a", "us-central1-b"]', '["us-central1-b"]')
    outcomes = cli.outcomes()
    assert "no stock; there is no capacity in us-central1-b: add other zones" in outcomes.pop("lab-serve-1")
    assert (outcomes["lab-serve-2"][:6], outcomes["lab-test-1"]) == ("failed", "done")
    cli.edit('["us-central1-b"]', '["us-central1-c"]')
    assert "another apply waits for it" in cli.outcomes("--wait", 10)["lab-serve-2"]
    assert "lab-serve-2: running, at 192.0.2.3" in cli.succeeds("apply").stderr
    assert list(google.instances) == [
        ("us-central1-a", "lab-test-1"),
        ("us-central1-c", "lab-serve-1"),
        ("us-central1-c", "lab-serve-2"),
    ]
    cli.edit("gpus_per_node = 2", 'gpus_per_node = 1\nmachine = "n1-standard-16"')
    cli.fails("plan", saying="gpu: 2 x nvidia-tesla-t4 -> 1 x nvidia-tesla-t4")
    cli.edit("[pools.test]", "[pools.one]")
    cli.edit("nodes = 2", "nodes = 1")
    assert cli.outcomes("--pool", "serve", "--shrink", "--prune") == {"lab-serve-2": "done"}
    assert cli.outcomes("--shrink") == {"lab-one-1": "done", "lab-test-1": "held: it needs --prune"}
    assert cli.outcomes("--prune") == {"lab-test-1": "done"}
    assert [name for _, name in google.instances] == ["lab-serve-1", "lab-one-1"]


def test_what_stands_in_the_way(cli, google, monkeypatch):
    use_example(cli, google, "gke")
    cli.set({"gke.cluster": "absent"})
    cli.fails(
        "plan", saying="there is no cluster projects/example-project/locations/us-central1/clusters/absent"
    )
    google.close()
    cli.fails("plan", saying="Google did not answer")
    Path(os.environ["GOOGLE_APPLICATION_CREDENTIALS"]).write_text('{"type": "dummy-secret"}')
    assert "dummy" not in cli.fails("plan", saying="gcloud auth application-default login").text
    monkeypatch.setitem(sys.modules, "google.cloud.container_v1", None)
    assert "google-cloud-container>=" in cli.fails("plan", saying="-m pip install").text


@pytest.mark.parametrize(
    ("platform", "pool", "key", "words"),
    [
        ("gke", 'gpu = "L4"\ngpus_per_node = 3', "gpus_per_node", "1, 2, 4 or 8"),
        ("gke", 'gpu = "H200"', "gpus_per_node", "must be 8"),
        ("gke", 'gpu = "A100"', "gpu", "A100-40GB or A100-80GB"),
        ("gke", 'gpu = "P100"', "gpu", "no machine type"),
        ("gke", 'gpu = "L4"\nmachine = "n1-standard-8"', "machine", "g2-standard-8"),
        ("gke", 'gpu = "T4"\nmachine = "n2-standard-8"', "machine", "n1-standard-8"),
        ("gke", 'gpu = "V100"\nmachine = "n1-standard-16"', "machine", "at most 12 vCPUs"),
        (
            "gke",
            'gpu = "T4"\nmachine = "n1-custom-64-65536"\ngpus_per_node = 2',
            "machine",
            "at most 48 vCPUs",
        ),
        ("gke", 'gpu = "L4"\nmachine = "g2-standard-24"\ngpus_per_node = 1', "machine", "has 2 GPUs"),
        ("gke", 'machine = "a2-highgpu-1g"', "gpu", "A100-40GB"),
        ("gke", 'gpu = "A100-40GB"\nmig.profiles = ["3g.20gb", "1g.5gb"]', "mig.profiles", "one profile"),
        ("gke", 'gpu = "A100-40GB"\nmig.profiles = ["1g.10gb"]', "mig.profiles", "one profile"),
        ("gke", 'gpu = "A100-40GB"\nmig.profiles = ["2x1g.5gb"]', "mig.profiles", "7x1g.5gb"),
        ("gke", 'gpu = "L4"\nmig.profiles = ["1g.5gb"]', "mig.profiles", "no MIG"),
        (
            "gke",
            'gpu = "RTX PRO 6000"\nmachine = "g4-standard-12"\ngke = { sharing = "time", clients = 2 }',
            "machine",
            "part of a card",
        ),
        ("gke", 'gpu = "L4"\ngke.sharing = "mps"', "gke.clients", "is missing"),
        (
            "gke",
            'gpu = "L4"\ngke.driver = "latest"\nimage = "ubuntu_containerd"',
            "gke.driver",
            "Container-Optimized",
        ),
        ("gke", 'gpu = "L4"\nimage = "WINDOWS_LTSC_CONTAINERD"', "image", "COS_CONTAINERD"),
        ("gke", 'gpu = "L4"\ndriver.branch = 580', "driver.branch", "no effect on gke"),
        (
            "gke",
            'gpu = "L4"\nzones = ["us-central1-a", "us-central1-b"]\nmax_nodes = 5',
            "max_nodes",
            "multiple of 2 6",
        ),
        ("gke", 'gpu = "L4"\nzones = ["europe-west4-a"]', "zones", "cluster's region"),
        (
            "gke",
            'gpu = "L4"\nlabels."cloud.google.com/gke-accelerator" = "a"',
            'labels."cloud.google.com/gke-accelerator"',
            "GKE keeps",
        ),
        ("gke", 'gpu = "H200"\ngpus_per_node = 8', "gpu", "can't be had on demand"),
        ("gke", 'gpu = "T4"\nmachine = "g2-custom-8-32768"', "machine", "has L4, not T4"),
        ("gke", 'gpu = "L4"\nspot = true\nreservation = "a"', "reservation", "can't go with spot"),
        ("gke", 'gpu = "L4"\nflex_start_hours = 8', "flex_start_hours", "nodes = 0"),
        ("gke", 'gpu = "L4"\nreservation = "A b"', "reservation", "projects/PROJECT"),
        ("gce", 'gpu = "L4"', "image", "is missing"),
        ("gce", 'gpu = "L4"\nimage = "My Image"', "image", "family/NAME"),
        ("gce", f'{IMAGE}gpu = "L4"\nmax_nodes = 4', "max_nodes", "no effect on gce"),
        ("gce", f'{IMAGE}gpu = "L4"\nzones = "us-central1"', "zones", "us-central1-a"),
    ],
)
def test_rule(cli, platform, pool, key, words):
    place = {"gke": "location", "gce": "zone"}[platform]
    table = f'{platform} = {{ project = "example-project", {place} = "us-central1-a" }}'
    cli.use(f'name = "lab"\nplatform = "{platform}"\n{table}\n[pools.a]\nnodes = 2\n{pool}')
    cli.has_error(f"pools.a.{key}", words)
