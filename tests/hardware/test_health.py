"""Faults from the driver's readings and the kernel's log, through `gpuyard gpu`."""

import json
import os
import shutil
from pathlib import Path

import pytest

from gpuyard.common.errors import GpuyardError
from gpuyard.hardware.source import scan
from gpuyard.hardware.vendors.nvidia.nvml_process import failure_report
from gpuyard.health import commands, record
from gpuyard.health.faults import Evidence, FaultChange, update_record
from gpuyard.health.kernel_log import LiveLog, LogEvent, LogText
from gpuyard.health.monitor import HealthMonitor
from tests.support.machines import FakeMachine
from tests.support.yard import assert_refused, gpuyard

FIRST, SECOND = "0000:9b:00.0", "0000:b3:00.0"
BOOT_ID = "proc/sys/kernel/random/boot_id"
RESET_NEEDED = "<gpu_recovery_action>Reset</gpu_recovery_action>"


def errors(count, since="volatile"):
    return f"<ecc_errors><{since}><dram_uncorrectable>{count}</dram_uncorrectable></{since}></ecc_errors>"


def report_of(source):
    return commands.health_report(HealthMonitor(str(source), scan(str(source))))


def kinds_in(source):
    return {each.address: [fault.kind for fault in each.faults] for each in report_of(source) if each.faults}


class Watched(FakeMachine):
    def __init__(self, root):
        super().__init__(root)
        self.write(BOOT_ID, "first boot")
        for address in (FIRST, SECOND):
            self.nvidia(address, "2330", "NVIDIA H100 80GB HBM3", 81559)

    def xid(self, number, text=""):
        self.log(f"NVRM: Xid (PCI:{FIRST[:-2]}): {number}, pid=1, name=python, {text}")

    def monitor(self, **options):
        return HealthMonitor(str(self.root), scan(str(self.root)), **options)

    def advice(self):
        return [fault.text for each in report_of(self.root) for fault in each.faults]

    def kinds(self):
        """Looks as an agent does, which stores what it has seen."""
        self.monitor(xid_rules=([], [])).poll()
        return kinds_in(self.root)


@pytest.fixture
def machine(tmp_path, monkeypatch):
    monkeypatch.setenv("GPUYARD_SNAPSHOT", str(tmp_path / "machine"))
    return Watched(tmp_path / "machine")


def test_no_public_capture_of_a_working_gpu_has_a_fault(shared):
    captures = sorted((shared / "nvidia-smi-xml").iterdir())
    assert len(captures) > 10
    assert {file.name: kinds for file in captures if (kinds := kinds_in(file))} == {}


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("ecc-injected", [["MemoryFailed", "MemoryErrors"]]),
        ("fabric-degraded", [["Fabric"]]),
        ("lost", [["MemoryFailed", "MemoryErrors"], ["Lost"]]),
    ],
)
def test_nvidia_smis_reports_of_faults(shared, name, expected):
    assert list(kinds_in(shared / f"nvidia-smi-xml-mock/gb200-{name}.xml").values()) == expected


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("xid119-gsp-timeout", {FIRST: ["Xid"]}),
        ("fell-off-bus-no-xid", {SECOND: ["Xid"]}),
        ("xid63", {}),
        ("kmsg-format-no-xid", {}),
    ],
)
def test_public_kernel_logs(shared, machine, name, expected):
    machine.nvidia("0000:10:1c.0", "2330", "NVIDIA H100 80GB HBM3", 81559)
    shutil.copy(shared / f"dmesg/{name}.log", machine.root / "dmesg")
    assert machine.kinds() == expected
    pasted = (
        (machine.root / "dmesg").read_text().replace("NVRM:", "\x1b[33mNVRM:\x1b[0m").replace("  ", "\xa0 ")
    )
    machine.write("dmesg", pasted)
    machine.write(BOOT_ID, "second boot")
    assert machine.kinds() == expected


@pytest.mark.parametrize(
    ("xid", "text", "fences"),
    [
        *((number, "", False) for number in (13, 31, 43, 45, 63, 69, 94, 999)),
        *((number, "", True) for number in (48, 64, 74, 79, 95, 109, 119, 167, 169, 171, 172, 173)),
        (149, "NETIR_LINK_EVT Fatal XC0 i0 Link 08", True),
        (145, "RLW_SRC_TRACK Nonfatal XC0 i0 Link 08", False),
    ],
)
def test_xids_by_the_catalogue(machine, xid, text, fences):
    machine.xid(xid, text)
    assert machine.kinds() == ({FIRST: ["Xid"]} if fences else {})


def test_a_site_may_differ_from_the_catalogue():
    stored = record.Record(ignored_xids=[109], fatal_xids=[94])
    update_record(stored, Evidence([], None, [LogEvent(1, FIRST, 109), LogEvent(2, SECOND, 94)], 2))
    assert stored.boot.xids == {SECOND: record.LoggedXid(94)}


@pytest.mark.parametrize(
    ("state", "kinds"),
    [
        (errors(1), ["MemoryErrors"]),
        (errors(9, since="aggregate"), None),
        (
            "<ecc_errors><volatile><double_bit><total>1</total></double_bit></volatile></ecc_errors>",
            ["MemoryErrors"],
        ),
        ("<ecc_errors><volatile><dram_correctable>99</dram_correctable></volatile></ecc_errors>", None),
        ("<remapped_rows><remapped_row_pending>Yes</remapped_row_pending></remapped_rows>", ["ResetNeeded"]),
        ("<retired_pages><pending_retirement>Yes</pending_retirement></retired_pages>", ["ResetNeeded"]),
        ("<fabric><state>Completed</state><status>Insufficient Resources</status></fabric>", ["Fabric"]),
        (RESET_NEEDED, ["ResetNeeded"]),
        (None, ["Lost"]),
    ],
)
def test_readings(machine, state, kinds):
    machine.nvidia_state(FIRST, state)
    assert machine.kinds() == ({FIRST: kinds} if kinds else {})
    machine.nvidia_state(FIRST, "")
    assert machine.kinds() == {}


def test_amds_counters_and_sensors(machine):
    machine.amd("0000:26:00.0", "74a1", 192)
    folder = "sys/bus/pci/devices/0000:26:00.0"
    sensors = {
        "gpu_busy_percent": 40,
        "mem_info_vram_used": 3 << 30,
        "hwmon/hwmon4/temp2_input": 61000,
        "hwmon/hwmon4/power1_input": 350_000_000,
    }
    for name, value in {**sensors, "ras/umc_err_count": "ue: 0\nce: 17\nde: 0"}.items():
        machine.write(f"{folder}/{name}", value)
    assert json.loads(gpuyard("gpu", "status", "--json").stdout)["gpus"][0] == {
        "address": "0000:26:00.0",
        "model": "MI300X",
        "healthy": True,
        "faults": [],
        "busy_percent": 40,
        "memory_used_mib": 3072,
        "temperature_c": 61,
        "power_w": 350,
        "jobs": None,
        "pods": [],
        "repair": None,
    }
    machine.write(f"{folder}/ras/gfx_err_count", "ue: 10\nce: 0")
    assert machine.kinds() == {"0000:26:00.0": ["RasErrors"]}
    machine.write(f"{folder}/ras/gfx_err_count", "ue: 0\nce: 0")
    machine.write(f"{folder}/ras/aca_umc", "ue: 2\nce: 0\nde: 0")
    assert machine.advice() == ["uncorrectable errors in its umc block: 2; reboot"]


def test_an_xid_outlasts_the_log_and_a_hang_but_not_a_reset(machine):
    machine.xid(119)
    machine.nvidia_state(FIRST, None)
    assert machine.kinds() == {FIRST: ["Xid", "Lost"]}
    (machine.root / "dmesg").write_text("overwritten\n")
    for state, expected in (("", ["Xid"]), (RESET_NEEDED, ["Xid", "ResetNeeded"]), ("", None), ("", None)):
        machine.nvidia_state(FIRST, state)
        assert machine.kinds().get(FIRST) == expected
    machine.xid(119)
    assert machine.kinds() == {FIRST: ["Xid"]}


@pytest.mark.parametrize(("xid", "after_reload"), [(119, {}), (79, {FIRST: ["Xid"]})])
def test_what_loading_the_driver_again_and_a_reboot_clear(machine, xid, after_reload):
    machine.xid(xid)
    assert machine.kinds() == {FIRST: ["Xid"]}
    machine.log("NVRM: loading NVIDIA UNIX Open Kernel Module for x86_64  580.95.05")
    assert machine.kinds() == after_reload
    (machine.root / "dmesg").unlink()
    machine.write(BOOT_ID, "second boot")
    assert machine.kinds() == {}


def test_a_gpu_that_leaves_the_bus_is_lost_until_it_is_forgotten(machine):
    assert machine.kinds() == {}
    machine.nvidia_state(SECOND, None)
    (machine.root / "sys/bus/pci/devices" / SECOND).unlink()
    assert machine.kinds() == {SECOND: ["Lost"]}
    assert "forgotten" in gpuyard("gpu", "enable", SECOND).stderr
    assert machine.kinds() == {}


def test_disable_lasts_over_a_reboot_and_shows_in_a_scan(machine):
    assert gpuyard("gpu", "disable", "9B:00.0", "--reason", "fan\n\x1b[31mrattles").returncode == 0
    machine.write(BOOT_ID, "second boot")
    status = gpuyard("gpu", "status")
    assert (status.returncode, "fan \\x1b[31mrattles" in status.stdout) == (1, True)
    assert [
        "rattles" in (gpu["problem"] or "") for gpu in json.loads(gpuyard("scan", "--json").stdout)["gpus"]
    ] == [True, False]
    assert gpuyard("gpu", "enable", "0").returncode == 0
    assert gpuyard("gpu", "status").returncode == 0


def test_disabling_follows_the_card_and_not_the_slot(machine):
    commands.disable(str(machine.root), "GPU-23300000-0000-0000-0000-000000000000", "bad")
    report = machine.root / "nvidia-smi.xml"
    report.write_text(
        report.read_text().replace("000000000000<", "00000000000x<").replace("000000000001<", "000000000000<")
    )
    assert machine.kinds() == {SECOND: ["Disabled"]}


def test_enable_forgets_an_xid_and_needs_force_against_the_driver(machine):
    machine.xid(48)
    machine.nvidia_state(FIRST, errors(1))
    assert_refused(gpuyard("gpu", "enable", FIRST), "stays out of service: uncorrectable", "--force")
    assert machine.kinds() == {FIRST: ["MemoryErrors"]}
    commands.enable(str(machine.root), FIRST, force=True)
    assert machine.kinds() == {}
    machine.nvidia_state(FIRST, errors(2))
    assert machine.kinds() == {FIRST: ["MemoryErrors"]}


def test_a_monitor_reports_each_change_once_and_asks_for_a_scan(machine):
    requests = []
    monitor = machine.monitor(request_scan=lambda: requests.append(1))
    machine.xid(13)
    assert (monitor.poll(), requests) == ([], [])
    machine.xid(79)
    assert [(each.address, each.faults[0].kind) for each in monitor.poll()] == [(FIRST, "Xid")]
    assert (monitor.poll(), requests) == ([], [1])
    commands.enable(str(machine.root), FIRST, force=False)
    assert (monitor.poll(), monitor.faults) == ([FaultChange(FIRST, ())], {FIRST: (), SECOND: ()})


def test_a_clean_scan_from_before_the_fault_proves_no_reset(machine):
    early = machine.monitor()
    machine.xid(48)
    machine.nvidia_state(FIRST, errors(1))
    assert machine.kinds() == {FIRST: ["Xid", "MemoryErrors"]}
    os.utime(early.record_file, (early.scan.started_at + 1,) * 2)
    early.poll()
    assert record.load(early.record_file).boot.xids == {FIRST: record.LoggedXid(48, is_confirmed=True)}


def test_nvml_hanging_and_coming_back_proves_no_reset(machine):
    machine.xid(79)
    machine.write("nvidia-smi.xml", failure_report("no answer in 90 s"))
    assert machine.kinds()[FIRST] == ["Xid", "Lost"]
    machine.nvidia_state(FIRST, "")
    assert machine.kinds() == {FIRST: ["Xid"]}


def test_a_monitor_that_cant_write_remembers_an_xid_until_someone_enables_the_gpu(machine):
    monitor = machine.monitor()
    monitor.record_file.parent.mkdir(parents=True)
    # Root may write anywhere, but not through a link in the place of this process's temporary file.
    monitor.record_file.with_name(f".health.json.{os.getpid()}").symlink_to("nowhere")
    machine.xid(119)
    monitor.poll()
    log = (machine.root / "dmesg").read_text()
    machine.write("dmesg", "overwritten")
    assert (monitor.poll(), list(monitor.warnings), monitor.record_file.exists()) == ([], ["record"], False)
    machine.write("dmesg", log)
    assert gpuyard("gpu", "enable", FIRST).returncode == 0
    assert monitor.poll() == [FaultChange(FIRST, ())]


@pytest.mark.parametrize("content", ["[", '{"version": 3}'])
def test_a_record_that_cant_be_read_is_left_alone_and_enables_nothing(machine, content):
    commands.disable(str(machine.root), FIRST, "fan")
    monitor = machine.monitor()
    monitor.record_file.write_text(content)
    machine.log("NVRM: Xid (PCI:0000:b3:00): 79, gone")
    monitor.poll()
    assert [faults[0].kind for faults in monitor.faults.values()] == ["Disabled", "Xid"]
    assert_refused(gpuyard("gpu", "enable", FIRST), "health.json is")
    assert monitor.record_file.read_text() == content


def test_short_spells_reach_the_history_with_no_server_and_every_user_can_read_it(machine):
    for words in (("disable", FIRST, "--reason", "fan"), ("enable", FIRST)):
        assert gpuyard("gpu", *words, umask=0o077).returncode == 0
    disabled, enabled = machine.monitor().history.entries()
    assert (disabled.gpu, disabled.text[-5:], enabled.text) == (FIRST, ": fan", "it is back in service")
    state = record.state_folder(None)
    assert {path.stat().st_mode & 0o777 for path in (state, *state.rglob("*"))} == {0o755, 0o644}


@pytest.mark.parametrize("prefix", ["", "Dec 01 10:00:00 gpu01 kernel: ", "[ 12.5] \x1b[33m"])
def test_health_and_doctor_read_every_form_of_the_log_alike(machine, prefix):
    lines = (
        "NVRM: Xid (PCI:0000:9b:00 GPU-I:05): 95, pid=1, Uncontained",
        "NVRM: The NVIDIA GPU 0000:b3:00.0",
        "NVRM: (PCI ID: 10de:26b5) installed in this system has",
        "NVRM: \x1b[0mfallen off the bus and is not responding to commands.",
    )
    machine.write("dmesg", "".join(f"{prefix}{line}\r\n" for line in lines))
    assert machine.kinds() == {FIRST: ["Xid"], SECOND: ["Xid"]}
    diagnosis = gpuyard("doctor", machine.root / "dmesg", "--json").stdout
    assert f"{FIRST} reported Xid 95" in diagnosis
    assert f"{SECOND} has fallen off the bus" in diagnosis


def test_only_an_xids_own_line_can_call_it_fatal():
    log = "NVRM: Xid (PCI:0000:9b:00): 145, Nonfatal\nNVRM: Fatal error elsewhere"
    assert LogText(log).events() == [LogEvent(0, FIRST, 145, is_fatal=False)]


def test_refusals(machine):
    assert_refused(gpuyard("gpu", "disable", "7"), f"no GPU '7'; its GPUs are at {FIRST} and {SECOND}")
    assert_refused(gpuyard("gpu", "disable", "0", "--reason", "x" * 201), "limit of 200")
    assert machine.kinds() == {}


def test_a_pretend_machine_never_touches_the_real_ones_record(machine):
    commands.disable(str(machine.root), FIRST, "test")
    assert not (record.state_folder(None) / record.FILE_NAME).exists()


def test_version_1_of_the_record_opens_whole(tmp_path):
    sample = Path(__file__).parents[1] / "formats/health-1.json"
    assert record.load(sample) == record.Record(
        [record.Disabled(FIRST, "GPU-1", "fan", "2026-12-25")],
        record.Boot("b", 7, {FIRST: "H100"}, {FIRST: record.LoggedXid(48, True)}, {FIRST: ["a fault"]}),
        [109],
        [94],
    )
    for text, reason in (
        ('{"version": 3}', "newer gpuyard"),
        ("[", "damaged"),
        ('{"version": 1}', "damaged"),
    ):
        (tmp_path / "health.json").write_text(text)
        with pytest.raises(GpuyardError, match=reason):
            record.load(tmp_path / "health.json")


def test_version_2_of_the_record_is_written_as_it_was_read(tmp_path):
    sample = Path(__file__).parents[1] / "formats/health-2.json"
    record.save(tmp_path / "health.json", record.load(sample))
    assert json.loads((tmp_path / "health.json").read_text()) == json.loads(sample.read_text())


@pytest.mark.parametrize(
    ("name", "number", "fix"),
    [
        ("Reset", 1, "reset it"),
        ("Reboot", 2, "reboot the host"),
        ("Recover IMEX Domain", 5, "see nvidia-imex's log"),
        ("Bus Reset", 6, "reset its PCIe bus"),
        ("System Reboot", 7, "reboot the host"),
    ],
)
def test_the_drivers_recovery_action_gives_the_remedy_from_nvml_and_from_the_log(machine, name, number, fix):
    machine.nvidia_state(SECOND, f"<gpu_recovery_action>{name}</gpu_recovery_action>")
    machine.xid(154, f"GPU recovery action changed from 0x0 (None) to 0x{number} (words)")
    assert [f"; {fix}" in text for text in machine.advice()] == [True, True]
    assert machine.kinds()[FIRST] == ["Xid"]
    machine.xid(154, f"GPU recovery action changed from 0x{number} (words) to 0x0 (None)")
    assert list(machine.kinds()) == [SECOND]


@pytest.mark.parametrize(("xid", "number"), [(79, 1), (119, 2)])
def test_the_stronger_of_an_xid_and_the_drivers_request_counts(machine, xid, number):
    machine.xid(xid)
    machine.xid(154, f"GPU recovery action changed from 0x0 (None) to 0x{number} (words)")
    machine.log("NVRM: loading NVIDIA UNIX Open Kernel Module for x86_64  580.95.05")
    (text,) = machine.advice()
    assert (f"Xid {xid}" in text, text.endswith("reboot the host")) == (True, True)


def test_a_switchs_fatal_error_takes_out_every_gpu_until_it_is_enabled(machine):
    machine.log("nvidia-nvswitch0: SXid (PCI:0000:05:00.0): 12028, Non-fatal, Link 32 egress error")
    assert machine.kinds() == {}
    machine.log("nvidia-nvswitch1: SXid (PCI:0000:06:00.0): 20034, Fatal, Link 48 LTSSM Fault Up")
    assert machine.kinds() == {FIRST: ["Fabric"], SECOND: ["Fabric"]}
    commands.enable(str(machine.root), FIRST, force=False)
    assert machine.kinds() == {SECOND: ["Fabric"]}


def test_amdgpus_messages(machine):
    machine.amd(gpu := "0000:26:00.0", "74a1", 192)
    for line, kinds in (
        ("ring comp_1.0.0 timeout, signaled seq=5, emitted seq=6", None),
        ("GPU reset(1) failed", ["Hung"]),
        ("GPU reset(2) succeeded!", None),
        ("Saved bad pages 129 reaches threshold value 128", ["MemoryFailed"]),
        ("GPU reset(3) succeeded!", ["MemoryFailed"]),
    ):
        machine.log(f"amdgpu {gpu}: amdgpu: {line}")
        assert machine.kinds().get(gpu) == kinds, line


def test_the_live_log_takes_the_kernels_records_and_no_programs(tmp_path):
    # Like /dev/kmsg, a pipe in packet mode gives one record for each read.
    reader, writer = os.pipe2(os.O_DIRECT)
    log = LiveLog(Path(f"/proc/self/fd/{reader}"))
    records = (
        "4,10,1,-;NVRM: Xid (PCI:0000:9b:00): 119, pid=1\n SUBSYSTEM=pci\n",
        "12,11,1,-;NVRM: Xid (PCI:0000:9b:00): 79, from a program\n",
        "4,12,1,-;NVRM: The NVIDIA GPU 0000:b3:00.0\\x0aNVRM: (PCI ID: "
        "10de:26b5) installed in this system has"
        "\\x0aNVRM: fallen off the bus and is not responding to commands.\n",
        *(f"4,{number},1,-;NVRM: Xid (PCI:0000:9b:00): 13, pid=2\n" for number in (13, 14, 15)),
        "3,16,1,-;amdgpu 0000:b3:00.0: amdgpu: GPU reset(1) failed\n",
        "3,17,1,-;nvidia-nvswitch1: SXid (PCI:0000:06:00.0): 20034, Fatal, Link 48\n",
    )
    for each in records:
        os.write(writer, each.encode())
    assert log.events() == [
        LogEvent(10, FIRST, 119),
        LogEvent(12, SECOND, 79),
        LogEvent(15, FIRST, 13),
        LogEvent(16, SECOND, message="reset failed"),
        LogEvent(17, "0000:06:00.0", 20034, message="switch failed"),
    ]
    log.close()
    os.close(reader)
    os.close(writer)
    assert "Xid errors go unseen" in LiveLog(tmp_path / "none").problem
