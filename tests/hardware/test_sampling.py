"""Samples of GPUs, and their division among holders."""

import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from pathlib import Path

import pytest

from gpuyard.hardware.inventory import GpuReading
from gpuyard.hardware.sampling.attribution import attribute
from gpuyard.hardware.sampling.pause import is_paused, sampling_paused
from gpuyard.hardware.sampling.sampler import GpuSampler
from gpuyard.hardware.sampling.samples import Extras, GpuSample, ProcessUse
from gpuyard.hardware.source import scan
from tests.stats.readings import reading
from tests.support.machines import FakeMachine
from tests.support.requirements import require_program
from tests.support.waiting import until

ALL = Extras(processes=True, sensors=True)
GPU = "0000:17:00.0"


@pytest.fixture(scope="module")
def nvml_library(tmp_path_factory):
    require_program("gcc")
    folder, source = tmp_path_factory.mktemp("nvml"), Path(__file__).parents[1] / "support/nvml_busy.c"
    subprocess.run(["gcc", "-shared", "-fPIC", "-o", folder / "libnvidia-ml.so.1", source], check=True)
    return folder


@pytest.fixture
def live(nvml):
    gpus = [gpu for gpu in scan(None).inventory.gpus if gpu.address.startswith(nvml)]
    with closing(GpuSampler(None)) as sampler:
        yield lambda extras=ALL: {
            name.removeprefix(f"{nvml}:"): sample for name, sample in sampler.read(gpus, extras).items()
        }


def children():
    pids = " ".join(file.read_text() for file in Path("/proc/self/task").glob("*/children")).split()
    return [pid for pid in pids if b"nvml_samples" in Path("/proc", pid, "cmdline").read_bytes()]


def test_one_child_gives_load_energy_and_each_process(live):
    first, second = live(), live(Extras())
    assert first["a0:00.0"].load == GpuReading(73, 0, 61, 250.5)
    assert (first["a0:00.0"].energy_j, second["a0:00.0"].energy_j) == (300, 600)
    assert first["a0:00.0"].processes == [ProcessUse(11, 50, 2048), ProcessUse(12, 0, 1024)]
    assert first["a3:00.0"].processes == [ProcessUse(11, 0, 2048), ProcessUse(12, 0, 1024)]
    sensors = first["a0:00.0"].sensors
    assert (sensors["compute_clock_mhz"], sensors["memory_clock_mhz"], sensors["remap_failed"]) == (
        1001,
        1002,
        0,
    )
    assert "encoder_percent" not in sensors
    assert (second["a0:00.0"].processes, second["a0:00.0"].sensors) == ([], {})


def test_a_mig_instance_has_memory_and_processes_but_no_load(live, monkeypatch):
    monkeypatch.setenv("STAND_IN_STATE", "mig")
    instance = live()["a1:00.0/1"]
    assert instance.load == GpuReading(memory_used_mib=0)
    assert instance.processes == [ProcessUse(11, None, 2048), ProcessUse(12, None, 1024)]


@pytest.mark.parametrize("state", ["unreachable", pytest.param("stalling", marks=pytest.mark.slow)])
def test_a_failed_gpu_hides_no_other(live, monkeypatch, state):
    monkeypatch.setenv("STAND_IN_STATE", state)
    assert sorted(live()) == sorted(live()) == ["a0:00.0", "a2:00.0", "a3:00.0"]


@pytest.mark.parametrize(("state", "said"), [("crash", "gave no answer"), ("mismatch", "version mismatch")])
def test_a_broken_driver_gives_no_samples_and_one_message(live, monkeypatch, caplog, state, said):
    monkeypatch.setenv("STAND_IN_STATE", state)
    assert live() == live() == {}
    (message,) = caplog.messages
    assert said in message


def test_a_pause_frees_the_driver_and_holds_scans_back(live):
    assert live()
    assert len(children()) == 1
    with ThreadPoolExecutor() as pool:
        with sampling_paused():
            scanning = pool.submit(scan, None)
            until(lambda: not children())
            assert (live(), children(), scanning.done()) == ({}, [], False)
        assert scanning.result().inventory.gpus
    assert live()


def test_a_pause_ends_with_its_process():
    program = "from gpuyard.hardware.sampling.pause import *\nwith sampling_paused(): input()"
    with subprocess.Popen([sys.executable, "-c", program], stdin=subprocess.PIPE) as pauser:
        until(is_paused)
        pauser.kill()
    assert not is_paused()


def test_a_snapshots_report_is_read_anew_and_a_torn_one_gives_nothing(tmp_path):
    machine = FakeMachine(tmp_path)
    machine.nvidia(GPU, "20b5", "NVIDIA A100 80GB PCIe", 81920)
    gpus, sampler = scan(str(tmp_path)).inventory.gpus, GpuSampler(str(tmp_path))
    assert sampler.read(gpus, ALL)[GPU].load == GpuReading(memory_used_mib=512)
    machine.nvidia_state(GPU, reading(80, 300, {7: 100}))
    assert sampler.read(gpus, ALL)[GPU] == GpuSample(GpuReading(80, 512, None, 300), None, [(7, None, 100)])
    machine.write("nvidia-smi.xml", "<nvidia_smi_log><gpu")
    assert sampler.read(gpus, ALL) == {}


def test_real_reports_give_what_their_scans_do(shared):
    for file in (shared / "nvidia-smi-xml").glob("*.xml"):
        gpus = [gpu for gpu in scan(str(file)).inventory.gpus if gpu.address]
        samples = GpuSampler(str(file)).read(gpus, ALL)
        assert [samples[gpu.id].load for gpu in gpus] == [gpu.view.load for gpu in gpus], file
    file = str(shared / "nvidia-smi-xml/nv-h100.xml")
    sample = next(iter(GpuSampler(file).read(scan(file).inventory.gpus, ALL).values()))
    assert (sample.sensors["memory_temperature_c"], sample.sensors["memory_clock_mhz"]) == (37, 2619)


def test_amd_is_read_from_sysfs_and_kfd(tmp_path):
    machine, device = FakeMachine(tmp_path), f"sys/bus/pci/devices/{GPU}"
    machine.amd(GPU, "740f", 64)
    files = {"gpu_busy_percent": 55, "mem_info_vram_used": 3 << 30}
    # The cap must not be taken for the power.
    files |= {"hwmon/hwmon2/power1_cap": 500_000_000, "hwmon/hwmon2/power1_input": 120_000_000}
    for name, value in files.items():
        machine.write(f"{device}/{name}", value)
    machine.write("sys/class/kfd/kfd/topology/nodes/1/gpu_id", 4711)
    machine.write("sys/class/kfd/kfd/proc/31/vram_4711", 2 << 30)
    machine.write("sys/class/kfd/kfd/proc/32/vram_4711", 0)
    sample = GpuSampler(str(tmp_path)).read(scan(str(tmp_path)).inventory.gpus, ALL)[GPU]
    assert sample == GpuSample(
        GpuReading(55, 3072, None, 120), None, [(31, None, 2048)], {"memory_free_mib": 62464}
    )


@pytest.mark.parametrize(
    ("busy", "processes", "expected"),
    [
        # Process 1 is a's, 2 is b's, and 9 is nobody's. Each holder gets busy, MiB and watts.
        (80, [(1, 60, 100), (2, 20, 50)], [(60, 100, 150), (20, 50, 50)]),
        (80, [(1, None, 100), (2, None, 50)], [(None, 100, 100), (None, 50, 50)]),
        (80, [(1, None, 100)], [(80, 100, 200), (0, 0, 0)]),
        (80, [(1, 30, 100), (9, 50, 7000)], [(30, 100, 100), (None, None, 50)]),
        (80, [], [(None, None, 100), (None, None, 50)]),
        (0, [], [(0, None, 100), (0, None, 50)]),
        (None, [(1, None, None)], [(None, None, 100), (None, 0, 50)]),
    ],
)
def test_a_shared_card_is_divided_by_process(busy, processes, expected):
    sample = GpuSample(GpuReading(busy, 9000, None, 200), 5, [ProcessUse(*each) for each in processes])
    uses = attribute(GPU, sample, {"a": 0.5, "b": 0.25}, {1: "a", 2: "b"}.get)
    assert [use[2:] for use in uses.values()] == [(*each, None) for each in expected]
