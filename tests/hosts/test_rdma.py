"""InfiniBand and RoCE in `plan` and `doctor`."""

import pytest

from gpuyard.hosts.doctor.network_checks import check_network
from gpuyard.hosts.survey.facts import Facts
from gpuyard.hosts.survey.reading import load_survey
from gpuyard.hosts.survey.saving import save_snapshot
from tests.hosts.test_plan_containers import BARE
from tests.support.surveys import installs, keys, new_files

CARDS = ("0000:05:00.0", "0000:06:00.0")
MODULES = ("mlx5_ib", "ib_uverbs", "ib_umad", "rdma_ucm")


def with_cards(host, *loaded):
    for number, card in enumerate(CARDS):
        host.pci(card, "15b3:1021", "0207", driver="mlx5_core")
        if loaded:
            host.rdma_port(card, f"mlx5_{number}")
    host.write("proc/modules", "\n".join(f"{name} 1 0 - Live" for name in loaded))
    return host


def findings(facts):
    return [f"{each.state}: {each.text}" for each in check_network(facts)]


def test_a_host_with_cards_gets_the_modules_and_unlimited_locked_memory(surveyed):
    host = with_cards(surveyed().with_driver()).containerd("version = 2", memlock=8388608)
    plan = host.add(kernel_modules=host.kernel).plan(BARE)
    assert installs(plan) == [f"linux-modules-extra-{host.kernel}"]
    assert plan.step("load-rdma").calls == (("modprobe", "-a", *MODULES),)
    assert ("restart_unit", "containerd.service") in plan.step("runtime-memlock").calls
    files = new_files(plan)
    assert "LimitMEMLOCK=infinity" in files["/etc/systemd/system/containerd.service.d/gpuyard-rdma.conf"]
    prepared = with_cards(surveyed().with_driver(), *MODULES).containerd("version = 2", memlock="unlimited")
    for path, text in files.items():
        prepared.write(path[1:], text.removesuffix("\n"))
    assert keys(prepared.add(unit_files="gpuyard-gpus.service enabled").plan(BARE)) == []
    assert findings(prepared.facts()) == ["ok: 2 of 2 ports active"]


def test_a_software_device_without_a_card_gets_the_modules_too(surveyed):
    host = surveyed().with_driver()
    for name, text in {"state": "4: ACTIVE", "phys_state": "5: LinkUp", "link_layer": "Ethernet"}.items():
        host.write(f"sys/class/infiniband/rxe0/ports/1/{name}", text)
    assert host.plan(BARE).step("load-rdma").calls == (("modprobe", "-a", *MODULES[1:]),)


def test_a_kernel_without_rdma_is_a_note_and_the_gpus_are_still_prepared(surveyed):
    host = with_cards(surveyed("debian-12").with_driver())
    plan = host.add(kernel_modules=host.kernel).plan(BARE)
    assert (keys(plan), "jobs can't use InfiniBand" in plan.notes[-1]) == (["boot"], True)


def test_gpudirect_with_the_proprietary_module_needs_ofed(surveyed):
    host = with_cards(surveyed().with_driver(is_open=False), *MODULES)
    assert "can't use GPUDirect" in host.plan(BARE).notes[-1]
    assert "warning: GPUDirect RDMA is off" in findings(host.facts())[-1]
    plan = host.add(programs="ofed_info").plan(BARE)
    assert "gpudirect" in keys(plan)
    assert "attempt modprobe nvidia_peermem" in new_files(plan)["/usr/local/sbin/gpuyard-gpus"]


@pytest.mark.parametrize(
    ("ports", "expected"),
    [
        ([{"state": "2: INIT"}], "broken: no subnet manager has taken up mlx5_0/1"),
        ([{"state": "1: DOWN"}], "warning: there is no link on mlx5_0/1"),
        ([{"state": "1: DOWN"}] * 2, "broken: there is no link on mlx5_0/1 and mlx5_1/1"),
        ([{"rate": 100}], "warning: mlx5_0/1 runs at 100 Gb/s, and like ports at 400"),
    ],
)
def test_doctor_reads_the_ports_from_a_saved_snapshot(surveyed, tmp_path, ports, expected):
    host = with_cards(surveyed().with_driver(), *MODULES)
    for number, port in enumerate(ports):
        host.rdma_port(CARDS[number], f"mlx5_{number}", **port)
    save_snapshot(host.facts().tree, tmp_path / "host.tar.gz")
    assert findings(Facts(load_survey(str(tmp_path / "host.tar.gz"))))[0] == expected


def test_doctor_names_the_modules_and_the_limit(surveyed):
    host = with_cards(surveyed().with_driver(), "mlx5_ib", "ib_umad").containerd(None, memlock=65536)
    assert findings(host.facts())[1:] == [
        "warning: RDMA lacks the modules ib_uverbs and rdma_ucm",
        "warning: containerd lets containers lock only 65536 bytes, too few for RDMA",
    ]
