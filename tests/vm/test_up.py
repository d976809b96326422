"""`up` with no settings, on a host with a kernel of its own and cgroup v2."""

import pytest

from tests.cluster.conftest import _room_tools, bundle, machine_room  # noqa: F401
from tests.cluster.guest import GuestHost
from tests.support.requirements import require_program, require_tool
from tests.tools.table import CLUSTER_KERNEL

OPEN_THE_GPU = """
stat -f -c %T /sys/fs/cgroup
nvidia-smi -L | wc -l
python3 -c '
import glob, os
try:
    os.open(glob.glob("/dev/nvidia[0-9]")[0], os.O_RDWR)
except OSError as error:
    print(error.strerror)'
"""


@pytest.mark.timeout(3600)
def test_one_command_from_a_bare_host_to_a_job(machine_room, bundle):  # noqa: F811
    require_program("qemu-system-x86_64", "mke2fs")
    require_tool(CLUSTER_KERNEL)
    room = machine_room
    (host,) = room.add_hosts(1, kind=GuestHost)
    assert host.sh("stat -f -c %T /sys/fs/cgroup") == "cgroup2fs\n"
    up, log = room.start(
        "gpuyard", "up", "admin@gpu01", "--ssh-config=ssh_config", "--yes", "--bundle", bundle
    )
    assert up.wait() == 0, log.read_text() + room.report()
    job = room.run("qrsh", "-now", "n", "-l", "gpu=1", OPEN_THE_GPU)
    # The cgroup lets it open its own GPU's node, behind which the made-up card has no driver.
    assert job.stdout == "cgroup2fs\n1\nNo such device or address\n", job.stderr + room.report()
