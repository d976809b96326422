"""A bare host in QEMU. With a kernel of its own it has cgroup v2, and needs none of the room's settings."""

import subprocess

from tests.cluster.driver import STAND_INS
from tests.cluster.host import BareHost
from tests.tools.table import CLUSTER_HOST, CLUSTER_KERNEL

_UNIT = """[Unit]
DefaultDependencies=no
Before=sysinit.target
[Service]
Type=oneshot
ExecStart=/usr/local/sbin/set-up-hardware {address} {gateway}
"""


class GuestHost(BareHost):
    def __init__(self, room, name, address, gpus, has_driver):
        (modules,) = (CLUSTER_KERNEL.folder / "modules").iterdir()
        super().__init__(room, name, address, gpus, has_driver, kernel=modules.name)
        texts = {
            "etc/systemd/system/hardware.service": _UNIT.format(address=address, gateway=room.ADDRESS),
            "etc/systemd/system/sysinit.target.d/hardware.conf": "[Unit]\nWants=hardware.service\n",
            "usr/local/sbin/set-up-hardware": (STAND_INS / "set-up-hardware").read_text(),
        }
        self._write({path: text.encode() for path, text in texts.items()})
        root = self.folder / "root"
        for command in (
            ["cp", "-a", CLUSTER_HOST.folder / "root", root],
            ["cp", "-a", modules.parent, root / "usr/lib"],
            ["cp", "-a", CLUSTER_KERNEL.folder / "boot", root],
            ["cp", "-r", f"{self.folder}/upper/.", root],
            ["cp", "-a", self.folder / "sys", root / "opt/hardware"],
            ["chroot", root, "sh", "-ec", f"ldconfig; depmod {modules.name}"],
            ["mke2fs", "-q", "-t", "ext4", "-d", root, self.folder / "disk.img", "40G"],
            [*self.prefix, "ip", "tuntap", "add", name, "mode", "tap"],
            [*self.prefix, "ip", "link", "set", name, "master", "room", "up"],
        ):
            subprocess.run(command, check=True)

    def start(self):
        # This kernel has its NVMe driver built in, so it needs no initial ramdisk.
        arguments = "root=/dev/nvme0n1 rw console=ttyS0 net.ifnames=0 mitigations=off cryptomgr.notests quiet"
        command = [
            *(
                "qemu-system-x86_64",
                "-machine",
                "q35",
                "-accel",
                "tcg,tb-size=1024",
                "-smp",
                "2",
                "-m",
                "4096",
            ),
            *("-nodefaults", "-display", "none", "-serial", f"file:{self.folder}/console.log"),
            *("-kernel", CLUSTER_KERNEL.folder / "vmlinuz", "-append", f"{arguments} systemd.getty_auto=no"),
            *("-drive", f"file={self.folder}/disk.img,format=raw,if=none,id=disk,cache=unsafe"),
            *("-netdev", f"tap,id=net,ifname={self.name},script=no,downscript=no"),
            *("-device", "nvme,drive=disk,serial=1", "-device", "virtio-net-pci,netdev=net,romfile="),
        ]
        self._process = subprocess.Popen([*self.prefix, *command], stdin=subprocess.DEVNULL)

    def power_off(self):
        if self._process:
            self._process.kill()
            self._process.wait()
