"""The least step for each fault, as `gpuyard gpu status` shows it."""

import pytest

from gpuyard.hardware.source import scan
from gpuyard.health.monitor import HealthMonitor
from gpuyard.health.repairs import Case
from gpuyard.repair.commands import advise
from gpuyard.repair.holders import holders_of, users_of
from tests.support.machines import FakeMachine

FIRST, SECOND, THIRD = (f"0000:0{bus}:00.0" for bus in (1, 2, 3))
XID = "NVRM: Xid (PCI:0000:01:00): "
RESET, REBOOT = "nvidia-smi --gpu-reset -i GPU-23300000-0000-0000-0000-000000000000", "systemctl reboot"


def commands(machine):
    monitor = HealthMonitor(str(machine.root), scan(str(machine.root)))
    assert monitor.faults[FIRST]
    return {address: each.command for address, each in advise(monitor).items()}


def nvidia_box(root, device="2330", name="NVIDIA H100 80GB HBM3"):
    machine = FakeMachine(root)
    machine.uuids = [machine.nvidia(address, device, name, 32768) for address in (FIRST, SECOND, THIRD)]
    machine.nvlink_pairs([(0, 2)])
    return machine


@pytest.mark.parametrize(
    ("line", "state", "command"),
    [
        (f"{XID}119, Timeout", "", RESET),
        (f"{XID}74, NVLink", "", RESET),
        (f"{XID}79, GPU has fallen off the bus.", "", REBOOT),
        (f"{XID}54, Auxiliary power is not connected", "", None),
        (f"{XID}154, GPU recovery action changed from 0x0 (None) to 0x2 (Node Reboot Required)", "", REBOOT),
        (f"{XID}154, GPU recovery action changed from 0x0 (None) to 0x5 (Recover IMEX Domain)", "", None),
        ("", "<remapped_rows><remapped_row_pending>Yes</remapped_row_pending></remapped_rows>", RESET),
        (f"{XID}64", "<remapped_rows><remapped_row_failure>Yes</remapped_row_failure></remapped_rows>", None),
        (f"{XID}119", "<gpu_recovery_action>Reboot</gpu_recovery_action>", REBOOT),
        ("", "<fabric><state>In Progress</state></fabric>", None),
        ("", None, REBOOT),
        (
            f"{XID}119",
            "<gpu_virtualization_mode><virtualization_mode>VGPU</virtualization_mode></gpu_virtualization_mode>",
            REBOOT,
        ),
    ],
)
def test_the_least_step_for_a_fault(tmp_path, line, state, command):
    machine = nvidia_box(tmp_path)
    machine.log(line)
    machine.nvidia_state(FIRST, state)
    assert commands(machine) == ({FIRST: command} if command else {})


def test_before_ampere_linked_gpus_are_reset_together(tmp_path):
    machine = nvidia_box(tmp_path, "1db5", "Tesla V100-SXM2-32GB")
    machine.log(f"{XID}48, DBE")
    assert commands(machine) == {FIRST: f"nvidia-smi --gpu-reset -i {machine.uuids[0]},{machine.uuids[2]}"}


@pytest.mark.parametrize(
    ("line", "command"),
    [
        ("uncorrectable hardware error(ERREVENT_ATHUB_INTERRUPT) detected!", "amd-smi reset --gpureset"),
        ("{3}socket: 0, die: 1, 2 new uncorrectable hardware errors detected in umc block", "amd-smi reset"),
        ("GPU reset(2) failed", REBOOT),
    ],
)
def test_the_least_step_for_a_fault_of_amd(tmp_path, line, command):
    machine = FakeMachine(tmp_path)
    machine.amd(FIRST, "740f", 64)
    machine.log(f"amdgpu {FIRST}: amdgpu: {line}")
    assert commands(machine)[FIRST].startswith(command)


def test_only_work_is_waited_for_and_a_vendors_monitor_is_known_by_its_unit(tmp_path, monkeypatch):
    machine = nvidia_box(tmp_path)
    processes = {
        "python": ("nvidia0", "/user.slice", 0),
        "elsewhere": ("nvidia1", "/user.slice", 0),
        "nv-hostengine": ("nvidia0", "/system.slice/nvidia-dcgm.service", 0),
        "dcgm-exporter": ("nvidia0", "/kubepods.slice/pod1", 0),
        "nvidia-persiste": ("nvidia0", "/system.slice/nvidia-persistenced.service", 0),
        "killed": ("nvidia0", "/user.slice", 0x100),
    }
    for pid, (name, (node, cgroup, pending)) in enumerate(processes.items(), 1):
        texts = {
            "comm": name,
            "cmdline": name,
            "cgroup": f"0::{cgroup}",
            "status": f"ShdPnd:\t{pending:016x}",
        }
        for file, text in texts.items():
            machine.write(f"proc/{pid}/{file}", text)
        (tmp_path / f"proc/{pid}/fd").mkdir()
        (tmp_path / f"proc/{pid}/fd/3").symlink_to(f"/dev/{node}")
    monkeypatch.setenv("GPUYARD_HOST_MOUNT", str(tmp_path))
    holders = holders_of(scan(str(tmp_path)).inventory.gpus[:1])
    assert {each.name: (each.must_be_awaited, each.unit) for each in holders} == {
        "python": (True, None),
        "nv-hostengine": (False, "nvidia-dcgm.service"),
        "dcgm-exporter": (True, None),
        "killed": (False, None),
    }


def test_a_pod_that_is_stuck_on_a_dead_gpu_is_not_waited_for_without_end(tmp_path, monkeypatch):
    machine = nvidia_box(tmp_path)
    machine.log(f"{XID}79, GPU has fallen off the bus.")
    monkeypatch.setenv("GPUYARD_HOST_MOUNT", str(tmp_path))
    monitor = HealthMonitor(str(tmp_path), scan(str(tmp_path)))
    monitor.record.repairs.cases.append(Case(FIRST, None, "H100", opened_at=1000))
    given_to = {FIRST: "ml/stuck", SECOND: "ml/stuck", THIRD: "ml/working"}
    assert users_of(monitor, given_to, now=1599).keys() == given_to.keys()
    assert users_of(monitor, given_to, now=1601) == {THIRD: ["ml/working"]}


def test_a_case_follows_its_card_and_a_replacement_is_in_service(tmp_path):
    machine = nvidia_box(tmp_path)
    monitor = HealthMonitor(str(tmp_path), scan(str(tmp_path)))
    with monitor.editing() as record:
        moved = Case(FIRST, machine.uuids[1], "H100", state="needs_service")
        record.repairs.cases = [moved, Case(THIRD, "GPU-replaced", "H100", state="needs_service")]
    faults = HealthMonitor(str(tmp_path), monitor.scan).faults
    assert [address for address in faults if faults[address]] == [SECOND]
