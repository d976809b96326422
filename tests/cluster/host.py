"""A bare host for `up`: Debian 13 with real systemd, sshd, sudo and apt, and with made-up GPUs."""

import secrets
import subprocess
from pathlib import Path

from tests.cluster.cgroups import end_cgroups, make_cgroups
from tests.cluster.driver import STAND_INS, driver_files, toolkit_files
from tests.hosts.mirror import KERNEL
from tests.hosts.site import SshHost
from tests.support.machines import FakeMachine
from tests.support.waiting import until
from tests.tools.table import CLUSTER_HOST

_REPORT = """set +e
systemctl --failed --no-legend
journalctl --no-pager --lines 30 --unit containerd
journalctl --no-pager --lines 40 --unit kubelet
tail -n 20 /var/lib/gpuyard/last-step.log
tail -n 12 /var/log/pods/*/*/*.log
exit 0
"""


class BareHost(SshHost):
    def __init__(self, room, name, address, gpus, has_driver, kernel=KERNEL):
        super().__init__(room, name)
        self.address, self.prefix, self.folder = address, room.prefix, room.state / name
        self._process = None
        machine = FakeMachine(self.folder)
        # NVML's stand-in has its GPUs at these addresses.
        for index in range(gpus):
            machine.pci(f"0000:{0xA0 + index:02x}:00.0", "10de:20b5", "0302", subsystem=0x1533)
        for folder in ("sys/bus/pci/drivers/nvidia", "sys/devices/pci0000:a0"):
            (self.folder / folder).mkdir(parents=True, exist_ok=True)
        texts = {
            **room.login_files(22),
            "etc/hostname": f"{name}\n",
            "etc/hosts": f"127.0.0.1 localhost\n{address} {name}\n",
            "etc/machine-id": f"{secrets.token_hex(16)}\n",
            "etc/resolv.conf": f"nameserver {room.ADDRESS}\n",
            "usr/local/sbin/modprobe": (STAND_INS / "modprobe").read_text(),
            f"usr/lib/modules/{kernel}/kernel/.keep": "",
        }
        self._write({path: text.encode() for path, text in texts.items()})
        if has_driver and gpus:
            self._write(driver_files(kernel) | toolkit_files())

    def _write(self, files):
        for path, data in files.items():
            target = self.folder / "upper" / path
            target.parent.mkdir(parents=True, exist_ok=True)
            target.write_bytes(data)
            target.chmod(0o755 if data.startswith(b"#!") else 0o600 if "site_key" in path else 0o644)

    def start(self):
        make_cgroups(self.folder, f"gpuyard-test-{secrets.token_hex(4)}-{self.name}")
        root, home = CLUSTER_HOST.folder / "root", f"--bind={self.site.home}:/home"
        command = [
            "bash",
            Path(__file__).with_name("boot.sh"),
            root,
            self.folder,
            self.name,
            self.address,
            home,
        ]
        with (self.folder / "console.log").open("a") as log:
            self._process = subprocess.Popen(
                [*self.prefix, *command],
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                start_new_session=True,
            )

    def wait(self):
        until(lambda: self._process.poll() is not None or self.boot_id(), timeout_s=180)
        assert self._process.poll() is None, (self.folder / "console.log").read_text()

    def power_on(self):
        self.start()
        self.wait()

    def power_off(self):
        """Without warning, as when the power fails."""
        end_cgroups(self.folder)
        if self._process:
            self._process.wait()

    def disconnect(self):
        subprocess.run([*self.prefix, "ip", "link", "set", self.name, "nomaster"], check=True)

    def reconnect(self):
        subprocess.run([*self.prefix, "ip", "link", "set", self.name, "master", "room"], check=True)

    def report(self):
        result = self.attempt(_REPORT)
        lines = (result.stdout + result.stderr).splitlines()
        return "".join(f"{self.name}: {line[:400]}\n" for line in lines)
