"""Which processes count as an attempt's."""

import subprocess
import sys
import time
from contextlib import contextmanager
from types import SimpleNamespace

from gpuyard.common.environment import ATTEMPT_VARIABLE
from gpuyard.runners.local.cgroups import Cgroups
from gpuyard.runners.local.orphans import RLIMIT_LOCKS, process_tag
from gpuyard.runners.local.process_use import ProcessMeter

NONCE = "0123456789abcdef"
TAG = f"import resource; resource.setrlimit({RLIMIT_LOCKS}, ({process_tag(NONCE)}, -1))"


@contextmanager
def process(program="", **variables):
    command = [sys.executable, "-S", "-c", f"{program}\nprint(flush=True); input()"]
    with subprocess.Popen(command, env=variables, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as child:
        child.stdout.readline()
        yield child.pid
        child.kill()


def read(meter):
    loads, owners = meter.read(
        [SimpleNamespace(nonce=NONCE, allocation=SimpleNamespace(start=time.time() - 1))]
    )
    return loads[NONCE], set(owners)


def test_either_the_tag_or_the_variable_makes_a_process_count():
    meter = ProcessMeter(None)
    assert read(meter) == ((None, None), set())
    with process(TAG) as tagged, process(**{ATTEMPT_VARIABLE: NONCE}) as named, process():
        load, pids = read(meter)
    assert pids == {tagged, named}
    assert load.memory_mib > 1


def test_with_cgroups_a_copied_tag_counts_for_nothing(tmp_path):
    (tmp_path / "cgroup.controllers").touch()
    # No controller can be enabled, so a group needs none of the kernel's files.
    (tmp_path / "cgroup.subtree_control").mkdir()
    cgroups = Cgroups(tmp_path)
    with process(TAG), process() as member:
        with open(cgroups.create(NONCE, (), 0, 1, None)[0][0], "w") as members:
            members.write(f"{member}\n")
        assert read(ProcessMeter(cgroups))[1] == {member}
