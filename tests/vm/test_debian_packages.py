"""Debian's real NVIDIA packages, installed into a chroot and built by DKMS."""

import json
import subprocess

from tests.support.machines import FakeMachine
from tests.support.waiting import until
from tests.support.yard import GPUYARD

MOUNT = """
mkdir upper work root
mount -t overlay none -o "lowerdir=$1,upperdir=upper,workdir=work" root
mount -t proc none root/proc
mount --bind machine/sys root/sys
printf '#!/bin/sh\\nexit 101\\n' | install /dev/stdin root/usr/sbin/policy-rc.d
touch mounted
exec sleep infinity
"""


def test_the_driver_is_built_installed_and_held(site, images):
    FakeMachine(site.folder / "machine").pci("0000:17:00.0", "10de:1db6", "0302")
    root = site.folder / "root"
    site.spec('gpu = "V100"\ndriver.source = "distribution"\nruntime.manage = false', [f"@chroot{root}"])
    holder = subprocess.Popen(
        ["unshare", "--mount", "sh", "-ec", MOUNT, "sh", images / "chroot"], cwd=site.folder
    )

    def inside(*command):
        entry = ["nsenter", f"--target={holder.pid}", "--mount", f"--wdns={site.folder}"]
        result = subprocess.run([*entry, *command], capture_output=True, text=True, stdin=subprocess.DEVNULL)
        assert result.returncode == 0, result.stdout + result.stderr
        return result.stdout

    def state(*arguments):
        return json.loads(inside(GPUYARD, *arguments, "--yes", "--json"))["hosts"][0]["state"]

    try:
        until((site.folder / "mounted").exists)
        sources = inside("cat", root / "etc/apt/sources.list")
        assert state("apply") == "changed"
        built = inside(
            "chroot", root, "sh", "-c", "modinfo -F version /lib/modules/*/updates/dkms/nvidia-current.ko"
        )
        assert built.startswith("535.")
        held = inside("chroot", root, "apt-mark", "showhold").split()
        assert {"nvidia-kernel-dkms", "libnvidia-ml1", "libcuda1", "nvidia-smi"} <= set(held)
        assert state("apply") == "unchanged"
        assert state("undo") == "changed"
        assert (
            inside("cat", root / "etc/apt/sources.list"),
            inside("chroot", root, "apt-mark", "showhold"),
        ) == (sources, "")
    finally:
        holder.kill()
        holder.wait()
