"""`up` replaces gpuyard itself, and then its database, while jobs run."""

import json
import os
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import pytest

import gpuyard
from tests.cluster.demo import QUEUE_SETTINGS
from tests.support.postgresql import PostgreSQLServer
from tests.support.waiting import until
from tests.tools.table import TESTS

pytestmark = [pytest.mark.slow, pytest.mark.xdist_group("one lab at a time"), pytest.mark.timeout(1500)]

EARLIER = "0.0.1"
HOLD = (
    "echo x >> /home/admin/runs; echo before; until [ -e /home/admin/gate ]; do sleep 0.2; done; echo after"
)
SWEEP = "echo $GPUYARD_TASK_ID >> /home/admin/tasks; sleep 1"
SIGNAL_SERVER = """for process in /proc/[0-9]*; do
  if grep -qs -- '--in-[c]luster' $process/cmdline; then kill -{} ${{process#/proc/}}; fi
done"""


@pytest.fixture
def earlier(_room_tools, tmp_path):
    """The variables that select a gpuyard of a lower version, and its bundle. No release has had `up` yet."""
    package = shutil.copytree(Path(gpuyard.__file__).parent, tmp_path / "earlier/gpuyard")
    (package / "__init__.py").write_text(f'__version__ = "{EARLIER}"\n')
    variables, folder = {"PYTHONPATH": str(package.parent)}, tmp_path / "earlier-bundle"
    program = (
        "import sys, pathlib, tests.cluster.bundles as b; b.write_test_bundle(pathlib.Path(sys.argv[1]))"
    )
    subprocess.run(
        [sys.executable, "-c", program, folder], cwd=TESTS.parent, env=os.environ | variables, check=True
    )
    yield variables, folder
    shutil.rmtree(folder)


@pytest.fixture
def database(machine_room):
    with tempfile.TemporaryDirectory() as folder:
        server = PostgreSQLServer(Path(folder), machine_room.ADDRESS, machine_room.prefix, "p@ss word")
        yield server
        server.stop()


def out(room, *command, **variables):
    began, result = time.monotonic(), room.run(*command, env=room.variables | variables)
    print(f"{time.monotonic() - began:.0f} s: {command}", flush=True)
    assert result.returncode == 0, result.stdout + result.stderr + room.report()
    return result.stdout


def pods(room, selector="app.kubernetes.io/instance=gpuyard"):
    return json.loads(room.kubectl("get", "pods", "-n", "gpuyard", "-l", selector, "-o=json"))["items"]


def versions(room):
    return {pod["spec"]["containers"][0]["image"].rpartition(":")[2].partition("-")[0] for pod in pods(room)}


def test_jobs_run_on_through_an_upgrade_a_move_and_a_frozen_leader(machine_room, earlier, bundle, database):
    room, (old_variables, old_bundle) = machine_room, earlier
    hosts, home = {each.name: each for each in room.add_hosts(2)}, room.home / "admin"

    def tasks():
        return [*map(int, (home / "tasks").read_text().split())] if (home / "tasks").exists() else []

    def await_more_tasks():
        before = len(tasks())
        until(lambda: len(tasks()) > before + 2, 120)

    room.write_spec(more=QUEUE_SETTINGS)
    out(room, "gpuyard", "up", "--yes", "--bundle", old_bundle, **old_variables)
    out(room, "gpuyard", "submit", "--gpus=1", "--", "sh", "-c", HOLD)
    out(room, "gpuyard", "submit", "--array=1-9999%2", "--", "sh", "-c", SWEEP)
    out(room, "gpuyard", "submit", "--hold", "--", "echo", "waited")
    until((home / "runs").exists, 120)
    await_more_tasks()
    assert versions(room) == {EARLIER}

    out(room, "gpuyard", "up", "--yes", "--bundle", bundle)
    until(lambda: versions(room) == {gpuyard.__version__})
    await_more_tasks()

    room.write_spec(more=f'[queue]\ndatabase = "{database.new_url()}"\n{QUEUE_SETTINGS}')
    out(room, "gpuyard", "up", "--yes", "--bundle", bundle, PGPASSWORD=database.password)
    await_more_tasks()

    (leader,) = pods(room, "gpuyard.io/leader")
    hosts[leader["spec"]["nodeName"]].sh(SIGNAL_SERVER.format("STOP"))
    began = time.monotonic()
    assert out(room, "qsub", "-terse", "-h", "-b", "y", "true") == "4\n"
    assert time.monotonic() - began < 30
    assert pods(room, "gpuyard.io/leader")[0]["spec"]["nodeName"] != leader["spec"]["nodeName"]
    hosts[leader["spec"]["nodeName"]].sh(SIGNAL_SERVER.format("CONT"))
    await_more_tasks()

    (home / "gate").touch()
    out(room, "sh", "-ec", "qhold 2; qrls 3; gpuyard wait 1 3")
    assert out(room, "sh", "-ec", "gpuyard logs 1; gpuyard logs 3") == "before\nafter\nwaited\n"
    assert (home / "runs").read_text() == "x\n"

    def counts():
        return json.loads(room.gpuyard("jobs", "--json").stdout)["jobs"][0]["tasks"]

    until(lambda: not counts()["running"] and counts()["succeeded"] == len(tasks()))
    assert (sorted(tasks()), counts()["failed"]) == (list(range(1, len(tasks()) + 1)), 0)
