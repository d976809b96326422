"""`make demo-cluster`."""

import re
import subprocess
import sys
from pathlib import Path

import pytest

from tests.cluster.demo import demonstrate
from tests.support.checkout import ROOT, call, commit_working_tree, make

pytestmark = [pytest.mark.xdist_group("one lab at a time"), pytest.mark.timeout(1200)]


def gpus_of(host):
    return re.findall(r"UUID: (\S+)\)", host.sh("nvidia-smi -L"))


def test_the_demo_needs_only_what_gpuyard_itself_needs():
    loaded = call(
        sys.executable, "-c", "import sys, tests.cluster.demo; print(*sys.modules)", cwd=ROOT
    ).split()
    assert not {"pytest", "hypothesis", "matplotlib"} & set(loaded)


def test_from_two_bare_hosts_to_jobs_that_hold_exactly_their_gpus(machine_room, bundle):
    single, spread = demonstrate(machine_room, bundle, 2)
    present = {host.name: gpus_of(host) for host in machine_room.hosts}
    ((name, seen),) = single.items()
    assert (seen, len(seen)) == (present[name], 2)
    assert spread.keys() == present.keys()
    assert all(len(seen) == 1 and seen[0] in present[name] for name, seen in spread.items())


@pytest.mark.slow
@pytest.mark.usefixtures("_room_tools")
def test_the_cluster_stays_until_it_is_ended(tmp_path):
    clone = commit_working_tree(tmp_path)
    run, without_install = clone / "build/demo-cluster/run", "--assume-old=.venv/.runtime"
    try:
        make(clone, without_install, "demo-cluster", "KEEP=1")
        for host in ("gpu01", "gpu02", "gpu03"):
            assert (
                call(
                    run, "qrsh", "-now", "n", "-l", f"gpu=1,h={host}", "echo $HOSTNAME; nvidia-smi -L | wc -l"
                )
                == f"{host}\n1\n"
            )
        assert "v1." in call(run, "kubectl", "get", "node", "gpu03")
        call(run, "sh", "-c", "cd && gpuyard plan --exit-code")
        assert subprocess.run([run, "sh", "-c", "exit 7"]).returncode == 7
        cgroups = [
            line for each in clone.glob("build/*/state/*/cgroups") for line in each.read_text().split()
        ]
    finally:
        make(clone, without_install, "demo-cluster-down")
    assert cgroups
    assert not any(Path(each).exists() for each in (*cgroups, run.parent))
