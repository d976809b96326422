"""Repairs by a real server and by `gpuyard gpu repair`, over stand-ins for the vendors' programs."""

import json
import tarfile

import pytest

from tests.support.machines import a100_box
from tests.support.waiting import until
from tests.support.yard import assert_refused

slow = pytest.mark.slow
RESET = "nvidia-smi --gpu-reset -i GPU-stand-in-1"


def test_a_faulty_gpu_is_reset_once_free_and_returns_as_it_was_set_up_until_it_fails_again(new_site):
    site = new_site()
    host, address = site.host, site.host.addresses[1]
    for state in ("persistence", "mig", "mig-mode"):
        host.state(1, state).touch()
    host.write("run/cdi/nvidia.yaml", "outdated")
    site.yard.serve()
    holder = host.hold(1)
    host.fault(1)
    until(lambda: [each["waits_for"] for each in site.repairs()["repairs"]] == [f"sleep (pid {holder.pid})"])
    assert not host.calls("reset")
    holder.kill()
    holder.wait()
    site.await_return(1)
    assert host.calls("reset") == [RESET]
    assert all(host.state(1, each).exists() for each in ("persistence", "mig"))
    assert "GPU-stand-in-1" in (host.root / "run/cdi/nvidia.yaml").read_text()
    assert site.events() == ["GPUResetStarted", "GPUTestStarted", "GPURepaired"]

    host.fault(1, xid=120)
    until(lambda: site.repairs()["needing_service"])
    assert "again within 24 hours" in site.status(1)["faults"][-1]["text"]
    assert host.calls("reset") == [RESET]
    with tarfile.open(site.yard.folder / site.yard("gpu", "report", address).stdout.strip()) as archive:
        files = {each.name.partition("/")[2]: archive.extractfile(each).read() for each in archive}
    assert b"Serial Number" in files["nvidia-smi.txt"]
    assert "nvidia-bug-report.log.gz" in files
    history = " | ".join(each["text"] for each in json.loads(files["report.json"])["history"])
    for words in ("Xid 119", "it is being reset", "it is being tested", "back in service", "needs service"):
        assert words in history
    metrics = site.yard.out(f"curl -s --unix-socket {site.yard.home.socket} http://x/metrics")
    assert 'gpuyard_repair_events_total{event="GPURepaired"' in metrics
    assert "gpuyard_gpus_needing_service{" in metrics


def test_while_repair_is_off_status_shows_the_command_and_repair_runs_it_once(new_site):
    site = new_site("")
    site.host.fault(1)
    assert f"would run `{RESET}`" in site.yard("gpu", "status").stdout
    assert not site.host.calls()
    result = site.yard("gpu", "repair", "1")
    assert (result.returncode, site.host.calls("reset")) == (0, [RESET]), result.stderr
    assert_refused(site.yard("gpu", "repair", "1"), "no fault")


def test_simulated_hardware_is_never_repaired(new_yard, tmp_path):
    box = a100_box(tmp_path / "box")
    (box / "dmesg").write_text("NVRM: Xid (PCI:0000:17:00): 119, pid=1, Timeout\n")
    yard = new_yard(box, config='repair = "reboot"')
    assert "nvidia-smi --gpu-reset -i GPU-20b5" in yard("gpu", "status").stdout
    assert_refused(yard("gpu", "repair", "0", "--yes"), "simulated")
    assert_refused(yard("drain", "*", "--reboot", "--reason", "new kernel"), "can't be rebooted")
    assert yard.client.request("GET", "/v1/repairs")["repairs"] == []


@slow
@pytest.mark.parametrize(("symptom", "words"), [("flip", "result is wrong"), ("stuck", "memory lost")])
def test_a_gpu_that_fails_its_test_stays_out_also_after_a_reboot(new_site, symptom, words):
    site = new_site()
    site.yard.serve()
    site.host.fault(1, cure=None, symptom=symptom)
    site.await_problem(1, words)
    assert site.status(1)["repair"]["command"] == "systemctl reboot"
    assert_refused(site.yard("gpu", "repair", "1"), "--yes")
    site.yard.kill_server()
    site.host.boot()
    site.yard.serve()
    until(lambda: site.events().count("GPURepairFailed") == 3)
    assert (len(site.host.calls("reset")), site.host.calls("reboot")) == (2, [])
    assert site.problem(1)


@slow
def test_a_reset_that_fails_restores_persistence_mode(new_site):
    site = new_site("")
    site.host.state(1, "persistence").touch()
    site.host.switch("refuses").touch()
    site.host.fault(1)
    result = site.yard("gpu", "repair", "1")
    assert (result.returncode, site.host.state(1, "persistence").exists()) == (1, True)
    assert "in use by another process" in result.stderr


@slow
def test_a_fault_that_no_software_cures_is_not_tried_and_enable_overrules_the_verdict(new_site):
    site = new_site()
    site.yard.serve()
    site.host.fault(1, xid=54)
    until(lambda: site.repairs()["needing_service"])
    assert_refused(site.yard("gpu", "repair", "1"), "no software cures")
    site.yard.kill_server()
    site.host.boot()
    assert [each["kind"] for each in site.status(1)["faults"]] == ["NeedsService"]
    assert (site.yard("gpu", "enable", "1").returncode, site.host.calls()) == (0, [])


@slow
def test_a_repair_goes_on_after_the_server_is_killed_in_the_middle_of_it(new_site):
    site = new_site()
    site.host.state(1, "persistence").touch()
    site.host.switch("slow").touch()
    site.yard.serve()
    site.host.fault(1)
    until(lambda: site.host.calls("reset"))
    assert_refused(site.yard("gpu", "repair", "1"), "under way")
    site.yard.kill_server()
    site.host.switch("slow").unlink()
    assert not site.host.state(1, "persistence").exists()
    assert "being reset" in site.status(1)["faults"][-1]["text"]
    site.yard.serve()
    site.await_return(1)
    assert site.host.state(1, "persistence").exists()
    assert site.events().count("GPUResetStarted") == 1


@slow
def test_a_card_has_only_so_many_tries(new_site):
    site = new_site('repair = "reset"\n[repair_limits]\ntries = 2\nrelapse_hours = 0')
    site.yard.serve()
    for times in (1, 2):
        site.host.fault(1)
        site.await_return(1, times)
    site.host.fault(1)
    until(lambda: site.repairs()["needing_service"])
    assert ("2 repairs in 7 days" in site.record().cases[0].note, len(site.host.calls("reset"))) == (True, 2)


@slow
def test_the_circuit_breaker_stops_all_repair_until_a_manager_closes_it(new_site):
    site = new_site()
    for index in range(3):
        site.host.fault(index)
    site.yard.serve()
    until(lambda: site.repairs()["breaker"])
    site.yard.kill_server()
    site.yard.serve()
    until(lambda: site.repairs()["repairs"])
    assert "3 of 4 GPUs had a fault within 10 minutes" in site.yard("repairs").stdout
    assert not site.host.calls("reset")
    assert "breaker is closed" in site.yard("repairs", "--close-breaker").stdout
    for index in range(3):
        site.await_return(index, times=3)


@slow
def test_an_amd_hive_is_drained_and_reset_together_and_its_old_count_is_no_new_fault(new_site):
    site = new_site(amd=True)
    host = site.host
    site.yard.serve()
    holder = host.hold(1)
    host.fault(0)
    site.await_problem(1, "since they are linked")
    assert (site.problem(2), host.calls()) == (None, [])
    holder.kill()
    holder.wait()
    site.await_return(0)
    assert host.calls() == [f"amd-smi reset --gpureset --gpu {host.addresses[0]}"]
    # Older drivers repeat the count whenever it is read.
    host.log(f"amdgpu {host.addresses[0]}: amdgpu: 2 uncorrectable hardware errors detected in umc block")
    assert (site.events().count("GPUTestStarted"), site.status(0)["faults"]) == (2, [])
    host.log(
        f"amdgpu {host.addresses[0]}: amdgpu: socket: 0, die: 1, "
        "1 new uncorrectable hardware errors detected in umc block"
    )
    until(lambda: site.repairs()["needing_service"])


@slow
def test_a_job_that_needs_every_gpu_starts_once_the_repair_has_ended(new_site):
    site = new_site()
    site.yard.serve()
    site.host.fault(2)
    site.await_problem(2, "Xid 119")
    site.yard.submit("all", f"test ! -e {site.host.state(2, 'flip')}", gpus=4)
    site.yard.wait_for("all", "succeeded")


@slow
def test_a_vendors_monitor_is_stopped_for_the_reset_and_started_again(new_site):
    site = new_site("")
    host, unit = site.host, "nvidia-dcgm.service"
    for file, text in {
        "comm": "nv-hostengine",
        "cgroup": f"0::/system.slice/{unit}",
        "status": "",
        "cmdline": "",
    }.items():
        host.write(f"proc/7/{file}", text)
    (held := host.root / "proc/7/fd/3").parent.mkdir()
    held.symlink_to("/dev/nvidia2")
    host.fault(1)
    repair = site.yard.start("gpu", "repair", "1")
    until(lambda: host.calls(f"systemctl stop {unit}"))
    assert not host.calls("reset")
    held.unlink()
    assert repair.wait() == 0, repair.stderr.read()
    assert host.calls()[-2:] == [RESET, f"systemctl start --no-block {unit}"]


@slow
def test_a_reboot_by_hand_is_finished_by_hand_and_a_card_that_it_did_not_cure_needs_service(new_site):
    site = new_site("")
    site.host.fault(1, xid=79, cure=None)
    repair = site.yard.start("gpu", "repair", "1", "--yes")
    until(site.host.wants_reboot)
    repair.kill()
    repair.wait()
    site.host.boot()
    assert site.status(0)["faults"]
    assert "its reboot failed: the kernel's result is wrong" in site.yard("gpu", "repair", "1").stderr
    assert [[each["kind"] for each in site.status(index)["faults"]] for index in (0, 1)] == [
        [],
        ["NeedsService"],
    ]
