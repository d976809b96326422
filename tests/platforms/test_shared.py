"""What holds on every platform."""

import json
import re
import shutil
import socket
import subprocess
import sys
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from gpuyard.common.errors import GpuyardError
from gpuyard.platforms import idempotency
from gpuyard.platforms.folder import MANIFEST
from gpuyard.platforms.table import PLATFORMS, platform_of, platform_rules
from gpuyard.spec.load import check_text
from tests.platforms.conftest import ROOT

FORMATS = ROOT / "tests/formats"


def test_the_guard_blocks_a_port_that_is_not_its_own(guard):
    with socket.create_server(("127.0.0.1", 0)) as server, socket.socket() as client:
        address = server.getsockname()
        for attempt in (client.connect, socket.create_connection):
            with pytest.raises(OSError, match="guard blocks"):
                attempt(address)
        assert guard.blocked == [address] * 2
        guard.blocked.clear()
        guard.ports.add(address[1])
        client.connect(address)


@pytest.mark.parametrize("platform", PLATFORMS)
def test_each_platform_has_a_valid_example_and_a_page_that_says_what_has_not_run(cli, platform):
    cli.example(platform)
    assert [each for each in cli.problems() if not each.warning] == []
    assert "has not been run against" in " ".join((ROOT / f"docs/{platform}.md").read_text().split())


def test_checking_loads_no_sdk():
    packages = ", ".join(f"gpuyard.platforms.{name}" for name in ("table", *PLATFORMS.values()))
    program = f"import sys, gpuyard.cli.main, {packages}; print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", program], text=True).split()
    assert {"openstack", "tencentcloud", "google.auth"} & set(loaded) == set()


@pytest.mark.parametrize(
    ("old", "new", "key", "words"),
    [
        ('platform = "gke"', 'platform = "gek"', "platform", '"gke"'),
        ('project = "example-project"', "", "gke.project", "is missing"),
        ('project = "example-project"', 'projct = "a"', "gke.projct", "project"),
        ('[gke]\nproject = "example-project"\nlocation = "us-central1"', "", "gke", "add [gke]"),
        ("[gke]", '[gce]\nproject = "a"\nzone = "b"\n[gke]', "gce", 'platform = "gce"'),
        ("nodes = 1\n", "", "pools.notebooks.nodes", "is missing"),
        ("nodes = 1\n", "nodes = 9999\n", "pools.notebooks.nodes", "limit of 10000"),
        ("spot = true", "cpus = 4", "pools.notebooks.cpus", "only on tkgi and yaook"),
        ('"A100-40GB"', '"A100-40BG"', "pools.train.gpu", "A100-40GB"),
        ('gpu = "T4"', 'gpu = ["T4", "L4"]', "pools.notebooks.gpu", "one model"),
        (
            '"e2-standard-4"',
            '"e2-standard-4"\ngpus_per_node = 1',
            "pools.general.gpu",
            "for a pool with GPUs",
        ),
        ('zones = ["us-central1-a"]\nnodes = 2', "nodes = 2", "pools.general.zones", "is a region"),
        (":NoSchedule", ":NO_SCHEDULE", "pools.notebooks.taints[0]", "NoSchedule"),
        ("use=notebooks:", "use=a,b:", "pools.notebooks.taints[0]", "key=value:Effect"),
        ('"research"', '"a,b=c"', "pools.train.labels.team", "63 letters"),
        (
            "team =",
            '"node-role.kubernetes.io/gpu" =',
            'pools.train.labels."node-role.kubernetes.io/gpu"',
            "Kubernetes keeps",
        ),
    ],
)
def test_one_mistake_is_one_problem(cli, old, new, key, words):
    cli.example("gke")
    cli.edit(old, new)
    cli.has_error(key, words)


def test_what_is_for_hosts_and_what_is_for_platforms(cli, monkeypatch):
    cli.use('name = "a"\n[pools.a]\nhosts = "h"\nspot = true')
    cli.has_error("pools.a.spot", "no effect on hosts")
    cli.edit("spot = true", "")
    cli.fails("render", saying="no files to render")
    assert cli("apply", "--prune").returncode == 2
    cli.example("gke")
    cli.fails("undo", saying="undo is for hosts")
    cli.fails("plan", "--host", "h", saying="--pool")
    cli.fails("plan", "--pool", "trian", saying="did you mean train")
    monkeypatch.setenv("GPUYARD_SNAPSHOT", str(FORMATS / "snapshot-1.tar.gz"))
    cli.fails("apply", "--yes", saying="unset GPUYARD_SNAPSHOT")


def test_render_loses_no_file_that_a_person_wrote(cli):
    cli.example("gke")
    cli.rendered()
    Path("out/node-pool-general.json").write_text("mine")
    cli.fails("render", "--out", "out", saying="node-pool-general.json in out would be lost")
    cli.edit("[pools.general]", "[pools.plain]")
    cli.edit("[pools.train]", "[pools.large]")
    cli.rendered()
    assert (Path("out/node-pool-general.json").read_text(), Path("out/node-pool-train.json").exists()) == (
        "mine",
        False,
    )
    cli.edit("[pools.plain]", "[pools.general]")
    assert "e2-standard-4" in cli.rendered("--force")["node-pool-general.json"]
    cli.fails("render", "--out", "cluster.toml/out", saying="Not a directory")


def test_stored_formats_open_and_newer_ones_are_refused(cli):
    cli.example("gke")
    Path("out").mkdir()
    Path("out/old.json").write_text("{}\n")
    shutil.copy(FORMATS / "rendered-1.json", f"out/{MANIFEST}")
    cli.rendered()
    assert not Path("out/old.json").exists()
    Path(f"out/{MANIFEST}").write_text('{"version": 2}')
    cli.fails("render", "--out", "out", saying="newer gpuyard")

    subject = "tkgi cluster lab.example.com lab"
    idempotency.record_sent(subject, "")
    (path,) = cli.folder.parent.glob("state/gpuyard/sent/*.json")
    assert path.name == "581896b033deb933764095dccab89b8b.json"
    shutil.copy(FORMATS / "sent-1.json", path)
    assert (idempotency.last_sent(subject).token, idempotency.last_sent(subject).pools) == (
        "e0e0d48c",
        ("general", "train"),
    )
    path.write_text(json.dumps(json.loads(path.read_text()) | {"version": 2}))
    with pytest.raises(GpuyardError, match="newer gpuyard"):
        idempotency.last_sent(subject)


@pytest.mark.parametrize(
    ("platform", "words"),
    [
        (
            "tkgi",
            ['"c": {}', "--network-profile n", "64bitMMIOSizeGB: 64", "--repo https://m/charts", "image: d"],
        ),
        ("tke", ['"cuda.run"', '"cudnn.tar.xz"', "CLOUD_SSD", "PNV4.7XLARGE116"]),
        (
            "gke",
            [
                "INSTALLATION_DISABLED",
                '"MPS"',
                "UBUNTU_CONTAINERD",
                '"minNodeCount": 0',
                "auth/cloud-platform",
            ],
        ),
        (
            "gce",
            ["regions/us-central1/subnetworks/gpus", "lab-a-1.us-central1-a.c.project.example.com.internal"],
        ),
    ],
)
def test_stored_specs_open_and_their_keys_take_effect(cli, platform, words):
    cli.use((FORMATS / f"cluster-1-{platform}.toml").read_text())
    text = "".join(cli.rendered().values())
    assert [each for each in words if each not in text] == []
    assert "accessConfigs" not in text


EXAMPLES = {name: (ROOT / f"examples/{name}.toml").read_text().splitlines() for name in PLATFORMS}
SETTINGS = sorted({line for lines in EXAMPLES.values() for line in lines if re.match(r"[\w.]+ = ", line)})
VALUES = [
    "0",
    "3",
    "99999",
    '""',
    '"x"',
    '"T4"',
    '"10de:ffff"',
    '"MI210"',
    '"vgpu"',
    '"passthrough"',
    "[]",
    "{}",
    "true",
]


@settings(max_examples=60)
@given(st.data())
def test_whatever_is_changed_in_an_example_is_a_problem_or_renders(data):
    lines = list(EXAMPLES[data.draw(st.sampled_from(list(PLATFORMS)))])
    for index in data.draw(st.lists(st.integers(3, len(lines) - 1), min_size=1, max_size=3)):
        key = lines[index].partition(" = ")[0]
        retyped = [f"{key} = {value}" for value in VALUES] if lines[index] in SETTINGS else [""]
        lines[index] = data.draw(st.just("") | st.sampled_from(retyped) | st.sampled_from(SETTINGS))
    checked = check_text("\n".join(lines), ROOT, platform_rules)
    if checked.spec and checked.spec.platform in PLATFORMS:
        assert all(file.text for file in platform_of(checked.spec).render(checked.spec, []).files)
    else:
        assert checked.spec or any(not each.is_warning for each in checked.problems)
