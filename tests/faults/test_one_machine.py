"""A line in a snapshot's `dmesg`, a real server, and real processes."""

import json

import pytest

from gpuyard.jobs.spool import Spool
from tests.support.machines import FakeMachine
from tests.support.waiting import until
from tests.support.yard import GPUYARD

CARDS = [f"0000:{bus}:00.0" for bus in ("17", "18", "19", "1a")]
# The first run fails once `crash` exists. Any later one succeeds.
SCRIPT = """echo "$RESTARTED $GPUYARD_GPUS" >> $JOB_NAME.log
[ $RESTARTED = 1 ] && exit; until [ -e crash ]; do sleep 0.05; done; exit 1"""


def xid_line(card, xid=79):
    return f"NVRM: Xid (PCI:{card.removesuffix('.0')}): {xid}, pid=1, name=python, an error"


def amd_line(card):
    return f"amdgpu {card}: amdgpu: 2 uncorrectable hardware errors detected in umc block"


def machine_with(folder, vendor="nvidia"):
    machine = FakeMachine(folder / "machine")
    for card in CARDS:
        if vendor == "amd":
            machine.amd(card, "740f", 64)
        else:
            machine.nvidia(card, "20b5", "NVIDIA A100 80GB PCIe", 81920)
    return machine


def runs(yard, name, count=1):
    """The value of RESTARTED and the card of each run, once there are so many."""
    log = yard.folder / f"{name}.log"
    until(lambda: log.exists() and log.read_text().count("\n") >= count)
    return [line.split() for line in log.read_text().splitlines()]


def qsub(yard, name, options):
    (yard.folder / "job.sh").write_text(SCRIPT)
    words = f"-N {name} -cwd -o /dev/null -j y -l gpu=1 {options} job.sh".split()
    return yard.start(*words, program=GPUYARD.with_name("qsub"))


@pytest.mark.parametrize(
    ("vendor", "line", "words"),
    [("nvidia", xid_line, "Xid 79"), pytest.param("amd", amd_line, "uncorrectable", marks=pytest.mark.slow)],
)
def test_a_line_in_the_log_moves_one_job_and_fails_another(new_yard, tmp_path, vendor, line, words):
    machine = machine_with(tmp_path, vendor)
    yard = new_yard(machine.root)
    waiters, cards = {}, {}
    for name, options in (("again", "-r y"), ("once", "-r n"), ("other", "-r n")):
        waiters[name] = qsub(yard, name, f"-sync y {options}")
        cards[name] = runs(yard, name)[0][1]
    machine.log(line(cards["again"]))
    machine.log(line(cards["once"]))
    assert [waiters[name].wait(60) for name in ("again", "once")] == [0, 1]
    assert runs(yard, "again")[1] == ["1", (set(CARDS) - set(cards.values())).pop()]
    assert (len(runs(yard, "once")), yard.job("other")["state"]) == (1, "running")
    assert words in waiters["once"].stderr.read()
    for job, name in ((1, "again"), (2, "once")):
        for command in (
            f"qacct -j {job}",
            f"gpuyard why {job}",
            f"gpuyard-slurm sacct -D -X -P -j {job} -o State,AdminComment",
        ):
            answer = yard.out(command)
            assert f"hardware fault of GPU {cards[name]}" in answer
            assert words in answer
        assert "NODE_FAIL" in answer


def test_a_fault_that_lets_work_go_on_only_drains(new_yard, tmp_path):
    machine = machine_with(tmp_path)
    yard = new_yard(machine.root)
    job = yard.submit("job", gpus=3)
    first, second, third = (gpu["id"] for gpu in job["assigned_gpus"])
    machine.log(xid_line(first, 31))
    machine.log(
        f"NVRM: Xid (PCI:{second[:-2]}): 154, action changed from 0x0 (None) to 0x4 (Drain and Reset)"
    )
    assert yard("gpu", "disable", third, "--reason", "fan").returncode == 0
    until(lambda: json.dumps(yard.client.request("GET", "/v1/cluster")).count("Xid 154"))
    yard.release("job")
    assert (yard.client.wait(job["id"])["state"], yard.runs("job")) == ("succeeded", 1)
    assert yard.submit("next", gpus=3)["state"] == "pending"


@pytest.mark.parametrize("kills_server", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_a_job_that_has_failed_is_matched_with_a_later_line(new_yard, tmp_path, kills_server):
    machine = machine_with(tmp_path)
    yard = new_yard(machine.root)
    waiter = qsub(yard, "job", "-sync y -r y")
    card = runs(yard, "job")[0][1]
    yard.submit("child", "true", after_ok=["1"])
    (yard.folder / "crash").touch()
    # The shepherd has reported the end.
    until(lambda: not Spool(yard.home.spool, 1, 1).has_shepherd())
    if kills_server:
        yard.kill_server()
    machine.log(xid_line(card, 119))
    yard.wait_for("child", "succeeded")
    assert waiter.wait(60) == 0
    records = yard.client.request("GET", "/v1/accounting?job=1")["records"]
    assert [(each["cause"], each["exit_status"]) for each in records] == [("hardware", 1), (None, 0)]


@pytest.mark.slow
def test_a_failure_makes_the_server_read_the_counters_of_an_amd_card(new_yard, tmp_path):
    machine = machine_with(tmp_path, "amd")
    yard = new_yard(machine.root)
    errors = f"{machine.root}/sys/bus/pci/devices/$GPUYARD_GPUS/ras"
    result = yard(
        "run", "--gpus", 1, "--", "sh", "-c", f"mkdir {errors}; echo 'ue: 2' > {errors}/umc_err_count; exit 5"
    )
    assert result.returncode == 5
    assert "hardware fault of GPU" in result.stderr
    assert "uncorrectable errors in its umc block" in result.stderr
