"""The system service under systemd, on a real kernel's cgroups. The GPUs are nodes without a driver."""

import re
import subprocess
import sys
import sysconfig
import tarfile
from pathlib import Path

from tests.support.machines import FakeMachine
from tests.support.waiting import until
from tests.support.yard import GPUYARD
from tests.vm.guest import WEB, Guest

# Opening a node that is allowed gets as far as the missing driver.
OPENED, DENIED = "No such device or address", "Operation not permitted"
PROBE = (
    "for n in 0 1 ctl; do cat /opt/box/dev/nvidia$n 2>&1 | sed 's/.*: //'; done; echo $SGE_HGR_gpu $(id -un)"
)
TWO_NUMA_NODES = ["-smp", "2,sockets=2"]
for node in range(2):
    TWO_NUMA_NODES += ["-object", f"memory-backend-ram,id=ram{node},size=512M"]
    TWO_NUMA_NODES += ["-numa", f"node,nodeid={node},cpus={node},memdev=ram{node}"]
# Both loops run on one core for the same span, and print the clock ticks that they got.
SPIN = """taskset -pc 0 $$ > /dev/null; touch ready.$NSLOTS; until test -e go; do sleep 1; done
until test -e stop; do :; done; cut -d' ' -f14,15 /proc/$$/stat > ticks.$NSLOTS"""
_USED = """
import sys, gpuyard.cli.main, gpuyard.server.main, uvicorn.protocols.http.h11_impl, anyio._backends._asyncio
import gpuyard.cli.server, gpuyard.runners.local.runner
print(*{name.partition(".")[0] for name in sys.modules})
"""


def pack_python(archive):
    """This interpreter, gpuyard, and the packages that the server imports, at their own paths."""
    library, packages = Path(sysconfig.get_path("stdlib")), Path(sysconfig.get_path("purelib"))
    unneeded = re.compile(r"test|site-packages|idlelib|tkinter|ensurepip|lib2to3|config-.*")
    paths = [each for each in library.iterdir() if not unneeded.fullmatch(each.name)]
    used = subprocess.run(
        [sys.executable, "-c", _USED], capture_output=True, text=True, check=True
    ).stdout.split()
    paths += [
        each for each in packages.iterdir() if each.name.removesuffix(".py") in used or each.suffix == ".pth"
    ]
    paths += [
        Path(sys.prefix, "pyvenv.cfg"),
        Path(__file__).parents[2] / "src",
        Path(sys.executable),
        GPUYARD,
    ]
    paths += GPUYARD.parent.glob("q*")
    linked = subprocess.run(
        ["ldd", sys.executable, *library.glob("lib-dynload/*.so")], capture_output=True, text=True
    )
    paths += map(Path, set(re.findall(r"=> (/\S+lib(?:python|sqlite|ffi|expat)\S+)", linked.stdout)))
    paths.append(Path(sys._base_executable))
    with tarfile.open(archive, "w", dereference=True) as tar:
        for path in paths:
            tar.add(path, filter=lambda member: None if ".opt-" in member.name else member)


def test_a_job_opens_only_its_own_gpus_keeps_to_its_memory_and_leaves_nothing(site, images, tmp_path):
    guest = Guest(site, images, [], TWO_NUMA_NODES)
    box = FakeMachine(tmp_path / "box", real_nodes=True)
    for bus in range(2):
        box.nvidia(f"0000:1{bus}:00.0", "1eb8", "Tesla T4", 15360)
        (box.root / f"sys/bus/pci/devices/0000:1{bus}:00.0/numa_node").write_text(f"{bus}\n")
    for node in (box.root / "dev").iterdir():
        node.chmod(0o666)
    subprocess.run(["tar", "-cf", site.folder / "www/box.tar", "-C", tmp_path, "box"], check=True)
    pack_python(site.folder / "www/python.tar")
    guest.sh(f"""
        curl -sf {WEB}/python.tar | tar -xC / --keep-directory-symlink; curl -sf {WEB}/box.tar | tar -xC /opt
        chmod o+x /root; ldconfig; ln -s {GPUYARD.parent}/q* {GPUYARD} /usr/local/bin
        mkdir /etc/gpuyard; echo 'slots = 4' > /etc/gpuyard/config.toml
        gpuyard serve --print-unit > /etc/systemd/system/gpuyard.service
        systemctl set-environment GPUYARD_SNAPSHOT=/opt/box; systemctl start gpuyard
    """)

    def as_admin(script):
        return guest.sh(f"su -l admin << 'END'\n{script}\nEND")

    def await_server():
        script = "systemctl show -P NRestarts gpuyard | grep -qx 0 || { journalctl -u gpuyard >&2; exit 1; }"
        until(
            lambda: guest.sh(f"{script}; curl -s --unix-socket /run/gpuyard/server.sock x/v1/server || :"),
            600,
        )

    def probe(gpus):
        script = f"cat > probe << 'EOF'\n{PROBE}\nEOF\n"
        script += f"rm -f out; qsub -sync y -j y -o out -l gpu={gpus} probe > /dev/null"
        return as_admin(f"{script}; cat out").splitlines()

    def cores(options):
        script = f"rm -f out; echo 'grep Cpus_allowed_list /proc/self/status' | qsub -sync y -o out {options}"
        return as_admin(f"{script} > /dev/null; cat out").split()[1]

    def check_processor_shares():
        assert [cores("-l gpu=1"), cores("-l gpu=1 -pe smp 3"), cores("-l gpu=0")] == ["0", "0-1", "0-1"]
        as_admin(f"rm -f ready.* ticks.* go stop; cat > spin << 'EOF'\n{SPIN}\nEOF")
        as_admin("qsub -pe smp 1 spin; qsub -pe smp 3 spin")
        until(lambda: len(as_admin("ls ready.* 2> /dev/null || :").split()) == 2, 120)
        as_admin("touch go; sleep 20; touch stop")
        until(lambda: not as_admin("qstat"), 120)
        one, three = (sum(map(int, as_admin(f"cat ticks.{slots}").split())) for slots in (1, 3))
        assert 2 < three / one < 4

    await_server()
    assert guest.sh("stat -fc %T /sys/fs/cgroup") == "cgroup2fs\n"
    as_admin(
        "echo 'echo $PPID > launcher; env -i setsid sleep 9000 & echo $! > daemon; wait' | qsub -l gpu=1"
    )
    assert probe(1) == [DENIED, OPENED, OPENED, "0 admin"]
    assert probe(0) == [DENIED, DENIED, OPENED, "admin"]

    as_admin("echo 'tail /dev/zero' | qsub -sync y -l mem=60M || :")
    assert re.search(r"failed +37 .*\nexit_status +137", as_admin("qacct -j 4"))
    assert "oom-kill:constraint=CONSTRAINT_MEMCG" in guest.sh("dmesg")

    guest.sh("systemctl restart gpuyard")
    await_server()
    assert as_admin("qstat").splitlines()[2].split()[4] == "r"
    assert guest.sh("cat /proc/$(cat ~admin/launcher)/cgroup") == "0::/gpuyard/launchers\n"
    shepherd = guest.sh("cut -d' ' -f4 /proc/$(cat ~admin/launcher)/stat")
    guest.sh(f"test -e /proc/$(cat ~admin/daemon); kill -9 {shepherd}")
    until(lambda: not as_admin("qstat"))
    until(
        lambda: (
            not guest.sh(
                "ls -d /proc/$(cat ~admin/daemon) /sys/fs/cgroup/gpuyard/[0-9a-f]*/ 2> /dev/null || :"
            )
        )
    )

    check_processor_shares()

    # The kernel can't move a controller to version 1 while version 2 has used it.
    guest.sh("sed -i 's/keep=me/systemd.unified_cgroup_hierarchy=0/' /boot/grub/grub.cfg")
    guest.reboot()
    guest.sh("systemctl set-environment GPUYARD_SNAPSHOT=/opt/box; systemctl start gpuyard")
    await_server()
    assert guest.sh("stat -fc %T /sys/fs/cgroup/cpuset") == "cgroupfs\n"
    assert probe(1) == [OPENED, DENIED, OPENED, "0 admin"]
    check_processor_shares()
