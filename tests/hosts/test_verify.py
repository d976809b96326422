"""`verify` through the real bindings and the real probe, over stand-ins for NVML and libcuda."""

import json
import subprocess
from pathlib import Path

import pytest

from gpuyard.hardware.source import scan
from gpuyard.health.speeds import compare
from gpuyard.solvers.known_good import default_path, load_records
from tests.support.machines import a100_box
from tests.support.requirements import require_program
from tests.support.yard import gpuyard


@pytest.fixture(scope="module")
def cuda_library(tmp_path_factory):
    require_program("gcc")
    folder = tmp_path_factory.mktemp("cuda")
    source = Path(__file__).parents[1] / "support/cuda_stand_in.c"
    subprocess.run(
        ["gcc", "-Wall", "-Werror", "-shared", "-fPIC", "-o", folder / "libcuda.so.1", source], check=True
    )
    return folder


@pytest.fixture
def verify(nvml, cuda_library, monkeypatch):
    monkeypatch.setenv("LD_LIBRARY_PATH", str(cuda_library), prepend=":")

    def run(**variables):
        for name, value in variables.items():
            monkeypatch.setenv(name, value)
        result = gpuyard("verify", "--json")
        gpus = [each for each in json.loads(result.stdout)["gpus"] if each["address"].startswith(nvml)]
        return result.returncode, gpus

    return run


def test_each_gpu_and_each_mig_device_passes_and_is_recorded(verify):
    _, gpus = verify(STAND_IN_STATE="mig")
    assert [(each["result"], bool(each["mig_device"])) for each in gpus] == [
        ("passed", place in (1, 2)) for place in range(5)
    ]
    assert [(each.gpu, each.driver) for each in load_records(default_path())] == [("A100", "550.107.02")]
    assert json.loads(gpuyard("drivers", "A100", "--json").stdout)["branch"] == 550


@pytest.mark.parametrize(
    ("fault", "words"),
    [("idle", "wrong"), ("flip", "wrong"), ("fabric", "fabric manager"), ("crash", "crashed")],
)
def test_one_bad_gpu_fails_alone_and_nothing_is_recorded(verify, fault, words):
    status, gpus = verify(STAND_IN_FAULT=fault, STAND_IN_FAULTY="GPU-stand-in-2")
    assert (status, [each["result"] for each in gpus]) == (1, ["passed", "passed", "failed", "passed"])
    assert words in gpus[2]["detail"]
    assert not default_path().exists()


def test_a_kernel_that_did_not_run_is_no_pass(verify, tmp_path, monkeypatch):
    assert verify(STAND_IN_STATE="lost")[1][1]["result"] == "not run"
    (tmp_path / "libcuda.so.1").write_text("not a library, and found first")
    monkeypatch.setenv("LD_LIBRARY_PATH", str(tmp_path), prepend=":")
    assert {each["result"] for each in verify(STAND_IN_STATE="")[1]} == {"not run"}
    monkeypatch.setenv("GPUYARD_SNAPSHOT", str(a100_box(tmp_path / "box")))
    result = gpuyard("verify")
    assert (result.returncode, result.stdout.count("not run"), default_path().exists()) == (1, 5, False)


def burn_in(nvml):
    result = gpuyard("verify", "--burn-in", "--seconds", "1", "--json")
    report = json.loads(result.stdout)
    slow = {(each["test"], *each["devices"]) for each in report["speeds"] if each["slow"]}
    return result.returncode, [each for each in report["gpus"] if each["address"].startswith(nvml)], slow


@pytest.mark.usefixtures("verify")
@pytest.mark.parametrize(
    ("fault", "test", "buses"),
    [
        ("slow", "compute", ["a2"]),
        pytest.param("slow-host", "host", ["a2"], marks=pytest.mark.slow),
        pytest.param("slow-peer", "peer", ["a0", "a2"], marks=pytest.mark.slow),
    ],
)
def test_a_burn_in_names_the_slow_card_or_link(nvml, monkeypatch, fault, test, buses):
    monkeypatch.setenv("STAND_IN_FAULT", fault)
    if test != "peer":
        monkeypatch.setenv("STAND_IN_FAULTY", "GPU-stand-in-2")
    status, gpus, slow = burn_in(nvml)
    assert (status, {each["result"] for each in gpus}) == (1, {"passed"})
    # On a busy machine, others may seem slow too. The next test is about those that are not.
    assert (test, *(f"{nvml}:{bus}:00.0" for bus in buses)) in slow


def test_only_what_is_slower_than_its_like_is_slow(tmp_path):
    inventory = scan(str(a100_box(tmp_path))).inventory
    ids = [gpu.id for gpu in inventory.gpus]
    outcomes = [{"speeds": {"compute": each, "host": 25}} for each in (100, 97, 80, 103, 20)]
    outcomes[0]["peers"] = {ids[1]: {"speed": 20}, ids[2]: {"speed": 270}}
    outcomes[1]["peers"] = {ids[3]: {"speed": 180}}
    outcomes[2]["peers"] = {ids[3]: {"error": "cuMemcpyPeer failed"}}
    speeds = compare(inventory, [(gpu, None) for gpu in inventory.gpus], outcomes)
    assert [str(each) for each in speeds if each.is_slow] == [
        f"the link between {ids[1]} and {ids[3]} is slow: 180.0 GB/s, where its like reach 270.0",
        f"the compute of {ids[2]} is slow: 80.0 GFLOP/s, where its like reach 100.0",
        f"the link between {ids[2]} and {ids[3]} failed: cuMemcpyPeer failed",
    ]


@pytest.mark.usefixtures("verify")
@pytest.mark.parametrize(
    ("fault", "words"),
    [("stuck", "memory lost"), pytest.param("unsteady", "different results", marks=pytest.mark.slow)],
)
def test_a_burn_in_fails_a_card_that_the_small_kernel_passes(nvml, monkeypatch, fault, words):
    monkeypatch.setenv("STAND_IN_FAULT", fault)
    monkeypatch.setenv("STAND_IN_FAULTY", "GPU-stand-in-2")
    status, gpus, _ = burn_in(nvml)
    assert (status, [each["result"] for each in gpus]) == (1, ["passed", "passed", "failed", "passed"])
    assert words in gpus[2]["detail"]
