"""Which packages and repositories a plan takes on each system."""

import subprocess

import pytest

from gpuyard.hosts.apply.dry_run import triable_packages
from gpuyard.hosts.doctor.chain import examine_log
from tests.hosts.test_plan_containers import BARE, with_secure_boot
from tests.support.requirements import require_program
from tests.support.surveys import installs, keys, new_files, refusal

BRIDGE = "/sys/bus/pci/devices/0000:05:00.0/vpd"


@pytest.mark.parametrize(
    ("system", "is_matched"), [("rocky-8.10", False), ("rocky-9.4", True), ("rhel-10.0", True)]
)
def test_dkms_comes_in_one_transaction_with_the_running_kernels_own_packages(surveyed, system, is_matched):
    host = surveyed(system)
    host.card()
    ((function, *names),) = host.plan(BARE).step("headers").calls
    assert (function, f"kernel-devel-matched-{host.kernel}" in names) == ("install_dkms", is_matched)


def test_a_cloud_kernel_gets_the_modules_that_the_plan_loads(surveyed):
    for system, package in (("ubuntu-24.04", "linux-modules-extra"), ("rocky-9.4", "kernel-modules")):
        host = surveyed(system).with_driver(ids="10de:2901").add(nvlink5=BRIDGE)
        host.add(kernel_modules=f"{host.kernel} mlx5_ib")
        assert installs(host.plan(BARE))[0] == f"{package}-{host.kernel}"
        host.add(packages=f"{package}-{host.kernel} 1")
        assert "has no ib_umad" in refusal(host.plan(BARE))
    for system in ("ubuntu-24.04", "debian-12"):
        host = surveyed(system)
        host.card("1002:74a1")
        plan = host.add(kernel_modules=host.kernel).plan(f"{BARE}driver.source = 'distribution'")
        if system == "debian-12":
            assert "has no amdgpu; boot the distribution's standard kernel" in refusal(plan)
        else:
            assert keys(plan)[:2] == ["extra-modules", "load-amdgpu"]


def test_a_signed_driver_gets_a_module_for_the_kernel_that_boots_next_too(surveyed):
    host = with_secure_boot(surveyed())
    host.add(kernels=f"6.8.0-90-generic\n{host.kernel}").card()
    plan = host.plan(f"{BARE}driver.branch = 595")
    assert installs(plan)[-2:] == [
        f"linux-modules-nvidia-595-server-open-{kernel}" for kernel in (host.kernel, "6.8.0-90-generic")
    ]
    assert "upgrade the kernel" in plan.step("driver").if_unavailable


def test_the_key_to_enrol_is_the_one_that_the_system_signs_with(surveyed):
    keys_by_system = {
        "ubuntu-24.04": "/var/lib/shim-signed/mok/MOK.der",
        "debian-13": "/var/lib/dkms/mok.pub",
    }
    findings = [each for link in examine_log("Key was rejected by service") for each in link.findings]
    (fix,) = [each.fix for each in findings if each.state == "broken"]
    for system, key in keys_by_system.items():
        host = with_secure_boot(surveyed(system))
        host.card()
        advice = refusal(host.plan(f"{BARE}driver.source = 'vendor'"))
        assert ([each for each in keys_by_system.values() if each in advice], key in fix) == ([key], True)


def test_a_cuda_that_nvidia_does_not_package_for_the_system_is_refused_before_the_driver(surveyed):
    host = surveyed()
    host.card()
    assert 'pin cuda = "12.5"' in refusal(
        host.plan(f"{BARE}driver = {{ cuda = '12.4', install = ['cuda'] }}")
    )
    assert "only containers can have 12.4" in host.plan(f"{BARE}driver.cuda = '12.4'").notes[0]


def test_a_driver_that_holds_the_cards_stays_though_nvidias_list_lacks_them(surveyed):
    assert "driver" not in keys(surveyed().with_driver("535.161.08", ids="10de:2335").plan(BARE))
    unloaded = surveyed().with_driver("535.161.08", ids="10de:2335", loaded=False)
    assert "needs R550" in unloaded.plan(BARE).step("driver").reason


def test_only_marked_bridges_mean_switches_where_the_mark_could_be_read(surveyed):
    host = surveyed().with_driver(ids="10de:2901")
    for bus in range(7):
        host.card("10de:2901", 0x20 + bus, driver="nvidia")
    host.pci("0000:05:00.0", "15b3:1021", "0207")
    assert host.facts().has_switches
    assert not host.add(nvlink5="").facts().has_switches


def test_the_fabric_manager_for_ubuntus_desktop_driver_comes_from_ubuntu(surveyed):
    host = surveyed().with_driver().add(packages="nvidia-driver-580 580.95.05-0ubuntu0.24.04.2 held")
    host.pci("0000:05:00.0", "10de:22a3", "0680")
    plan = host.plan(BARE)
    assert (installs(plan)[0], "gpuyard-nvidia" in keys(plan)) == ("nvidia-fabricmanager-580", False)


def test_rocm_7_on_rhel_gets_what_amds_guide_adds(surveyed):
    host = surveyed("rocky-9.6")
    host.card("1002:74a1")
    plan = host.plan(f"{BARE}driver = {{ rocm = '7.1', install = ['rocm'] }}")
    repositories = [text for path, text in new_files(plan).items() if path.endswith(".repo")]
    assert ["priority=50" in text for text in repositories] == [True] * 3
    assert "https://repo.radeon.com/graphics/7.1.1/el/9.6/main/x86_64\n" in repositories[2]
    assert ("add_build_repositories",) in plan.step("amd-driver").calls
    assert "gpuyard-graphics" not in keys(host.plan(f"{BARE}driver.rocm = '6.4'"))


def test_apt_takes_nvidias_r580_and_not_ubuntus_newer_one_of_the_same_name(surveyed, tmp_path):
    require_program("apt-ftparchive")
    host = surveyed()
    host.card()
    plan = host.plan(f"{BARE}driver = {{ source = 'vendor', branch = 580 }}")
    folder = tmp_path / "apt"
    for origin, version in (("NVIDIA", "580.95.05-0ubuntu1"), ("Ubuntu", "580.126.09-0ubuntu0.24.04.1")):
        (folder / "lists").mkdir(parents=True, exist_ok=True)
        stem = folder / f"lists/{origin.lower()}.invalid_._"
        stem.with_name(f"{stem.name}Release").write_text(f"Origin: {origin}\n")
        stem.with_name(f"{stem.name}Packages").write_text(
            f"Package: libnvidia-compute-580\nVersion: {version}\nArchitecture: all\n"
        )
        with (folder / "sources.list").open("a") as sources:
            sources.write(f"deb [trusted=yes] http://{origin.lower()}.invalid/ ./\n")
    (folder / "preferences").write_text(new_files(plan)["/etc/apt/preferences.d/gpuyard-nvidia"])
    options = [f"-oDir::{name}={folder}" for name in ("Etc", "State", "Cache")]
    policy = subprocess.check_output(["apt-cache", *options, "policy", "libnvidia-compute-580"], text=True)
    assert ("Candidate: 580.95.05-0ubuntu1" in policy, "580.126.09" in policy) == (True, True), policy


def test_the_dry_run_tries_every_package_with_the_fabric_manager_at_the_new_drivers_version(surveyed):
    host = surveyed().with_driver("570.86.15")
    host.pci("0000:05:00.0", "10de:22a3", "0680")
    tried = triable_packages(host.plan("driver.branch = 620").steps, host.facts())
    assert tried == [
        *("dkms", f"linux-headers-{host.kernel}", "gcc", "make", "nvidia-open=620.*"),
        *("nvidia-fabricmanager=620.*", "libnvidia-nscq=620.*", "nvidia-container-toolkit"),
    ]
    assert triable_packages(host.plan(BARE).steps, host.facts())[0] == "nvidia-fabricmanager-570=570.86.15*"


def test_persistence_mode_is_turned_on_now_and_at_each_boot(surveyed):
    host = surveyed().with_driver()
    report = '<nvidia_smi_log><gpu id="0000:17:00.0"><persistence_mode>{}</persistence_mode></gpu></nvidia_smi_log>'
    for mode, expected in (("Disabled", ["persistence", "boot"]), ("Enabled", ["boot"])):
        host.write("nvidia-smi.xml", report.format(mode))
        assert keys(host.plan(BARE)) == expected
    assert "attempt persistence_on\n" in new_files(host.plan(BARE))["/usr/local/sbin/gpuyard-gpus"]
