"""The installed command and real processes, on a snapshot whose report changes."""

import csv
import json
import sys
import time

import pytest
from pytest import approx  # noqa: PT013

from gpuyard.client.connection import stop_server
from tests.stats.readings import reading
from tests.support.machines import FakeMachine
from tests.support.waiting import until
from tests.support.yard import HOLD, Yard, assert_refused

pytestmark = pytest.mark.xdist_group("stats")

GPUS = ["0000:17:00.0", "0000:18:00.0"]
CONFIG = "slots = 8\nsample_s = 0.1\ngpu_fractions = true\n"
WORK = "import os, time; data = b'x' * (80 << 20)\nwhile time.process_time() < 0.3: pass\nos.system({!r})"


@pytest.fixture(scope="module")
def served(tmp_path_factory):
    machine = FakeMachine(tmp_path_factory.mktemp("box"))
    for address in GPUS:
        machine.nvidia(address, "20b5", "NVIDIA A100 80GB PCIe", 81920)
    yard = Yard(tmp_path_factory.mktemp("yard"), machine.root, CONFIG)
    yard.machine = machine
    yield yard
    yard.close()


@pytest.fixture
def yard(served):
    yield served
    served.client.act("cancel", [], users=["*"], signal="KILL")
    until(lambda: not served.client.request("GET", "/v1/jobs")["jobs"])


def stats_of(yard, job):
    return yard.client.request("GET", f"/v1/jobs/{job}/stats")


def sampled_for(yard, job, seconds):
    return until(
        lambda: (gpus := stats_of(yard, job)["gpus"]) and gpus[0]["measured_s"] >= seconds and gpus[0]
    )


def test_a_job_is_shown_live_and_afterwards_and_through_a_crash(yard):
    for address, busy, watts in zip(GPUS, (80, 0), (360, None), strict=True):
        yard.machine.nvidia_state(address, reading(busy, watts))
    command = [sys.executable, "-c", WORK.format("until [ -e train ]; do sleep 0.05; done")]
    job = yard.submit("train", gpus=2, command=command)["id"]
    until(lambda: (stats := stats_of(yard, job))["peak_memory_mib"] and stats["peak_memory_mib"] > 80)
    sampled_for(yard, job, 1)
    status = json.loads(yard("gpu", "status", "--json").stdout)["gpus"]
    assert [[(each["job"], each["name"]) for each in gpu["jobs"]] for gpu in status] == [[(job, "train")]] * 2
    yard.kill_server()
    yard.machine.nvidia_state(GPUS[0], reading(40, 360))
    assert stats_of(yard, job)["gpus"][0]["peak_busy_percent"] == 80
    until(lambda: stats_of(yard, job)["gpus"][0]["mean_busy_percent"] < 79)
    assert f"{job} train (" in yard("gpu", "status").stdout
    yard.release("train")
    yard.wait_for("train", "succeeded")
    before = stats_of(yard, job)
    stop_server(yard.home)
    stats = json.loads(yard("stats", job, "--json").stdout)
    used, unused = stats["gpus"]
    assert (used["energy_wh"], used["mean_busy_percent"]) == (
        before["gpus"][0]["energy_wh"],
        before["gpus"][0]["mean_busy_percent"],
    )
    assert (used["address"], used["peak_memory_mib"]) == (GPUS[0], 512)
    assert used["energy_wh"] == approx(used["measured_s"] / 10, rel=0.01)
    assert (unused["mean_busy_percent"], unused["energy_wh"]) == (0, None)
    assert stats["cpu_seconds"] >= 0.29
    assert 80 < stats["peak_memory_mib"] < 150
    text = yard("stats", job, "--follow").stdout
    for words in ("1 of 2 GPUs was never used", "fits a 1g.10gb slice", "512.0M of 80.0G", "▇", "▁"):
        assert words in text, text
    rows = list(csv.DictReader(yard("usage", "--by-month", "--csv").stdout.lstrip("\ufeff").splitlines()))
    assert rows[-1]["month"] == time.strftime("%Y-%m")
    assert sum(float(row["energy_wh"]) for row in rows) == approx(used["energy_wh"], abs=0.001)


def test_a_fraction_over_its_memory_is_ended_and_its_neighbour_is_not(yard):
    jobs = {
        name: yard.submit(name, f"echo $$ > $0.pid; {HOLD}", resources={"gpu": "0.25"})
        for name in ("greedy", "modest")
    }
    for name in jobs:
        until(lambda name=name: yard.runs(name))
    greedy, modest = (int((yard.folder / f"{name}.pid").read_text()) for name in jobs)
    (address,) = {yard.job(name)["assigned_gpus"][0]["id"] for name in jobs}
    # What a process outside the queue takes counts against neither.
    yard.machine.nvidia_state(address, reading(50, 100, {greedy: 20480, modest: 1000, 1: 50000}))
    until(lambda: stats_of(yard, jobs["greedy"]["id"])["gpus"][0]["peak_memory_mib"] == 20480)
    assert yard.job("greedy")["state"] == "running"
    yard.machine.nvidia_state(address, reading(50, 100, {greedy: 30000, modest: 1000}))
    ended = yard.wait_for("greedy", "failed")
    assert ended["cause"] == "gpu_memory"
    assert f"it had 30000 MiB on GPU {address}, and 0.25 of that card is 20480 MiB" in ended["reason"]
    assert stats_of(yard, jobs["modest"]["id"])["gpus"][0]["peak_memory_mib"] == 1000
    yard.release("modest")
    yard.wait_for("modest", "succeeded")


@pytest.mark.slow
def test_an_idle_job_is_warned_by_mail_and_in_its_terminal_and_then_makes_way(yard):
    mail = yard.folder / "mail"
    command = json.dumps(["sh", "-c", f"echo $GPUYARD_NOTICE $GPUYARD_SUBJECT >> {mail}"])
    yard.reconfigure(f'{CONFIG}notify_command = {command}\n[queues."all.q"]\nidle_warn = 1\nidle_stop = 2')
    for address in GPUS:
        yard.machine.nvidia_state(address, reading(0))
    run = yard.start(
        "run", "--name", "notebook", "--gpus", 2, "--", "sh", "-c", "while echo; do sleep 0.2; done"
    )
    while "warning: its GPUs have been idle for" not in (line := run.stderr.readline()):
        assert line
    until(lambda: "idle for 0:00:03" in (yard.job("notebook")["reason"] or ""))
    yard.submit("next", "true", gpus=1)
    yard.wait_for("next", "succeeded")
    assert "and another job needed them" in run.stderr.read()
    (notice,) = mail.read_text().splitlines()
    assert notice.startswith(f"idle Job {yard.job('notebook')['id']} (notebook): its GPUs have been idle")
    yard.reconfigure(CONFIG)


def test_a_job_that_does_not_exist_is_refused(yard):
    assert_refused(yard("stats", 999), "there is no job 999")
