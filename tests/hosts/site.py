"""Hosts for `apply`: real systemd, sshd, sudo, apt and containerd in containers, with made-up GPUs."""

import json
import os
import shutil
import signal
import socket
import subprocess
import sys
from pathlib import Path

from tests.hosts.mirror import KERNEL
from tests.support.command import GPUYARD, gpuyard
from tests.support.machines import FakeMachine
from tests.support.waiting import until
from tests.tools.table import LAB

_HERE = Path(__file__).parent
_HARDWARE_UNIT = """[Unit]
DefaultDependencies=no
Before=sysinit.target
[Service]
Type=oneshot
ExecStart=/usr/local/sbin/modprobe boot
"""


def allow_ctrl_c():
    """A shell starts its background jobs with it ignored."""
    signal.signal(signal.SIGINT, signal.SIG_DFL)


def free_port():
    with socket.socket() as listener:
        listener.bind(("127.0.0.1", 0))
        return listener.getsockname()[1]


class Site:
    """An administrator's folder, with a key, known hosts and a spec."""

    def __init__(self, folder):
        self.folder = folder
        self.hosts = []
        for name in ("key", "host-key"):
            subprocess.run(["ssh-keygen", "-qt", "ed25519", "-N", "", "-f", folder / name], check=True)
        (folder / "known_hosts").touch()
        (folder / "ssh_config").touch()

    def admit(self, name, port, user="admin", address="127.0.0.1"):
        """Makes `name` a host that SSH knows."""
        with (self.folder / "ssh_config").open("a") as config:
            config.write(f"Host {name}\n HostName {address}\n Port {port}\n User {user}\n")
            config.write(f" IdentityFile {self.folder}/key\n UserKnownHostsFile {self.folder}/known_hosts\n")
        with (self.folder / "known_hosts").open("a") as known:
            place = address if port == 22 else f"[{address}]:{port}"
            known.write(f"{place} {(self.folder / 'host-key.pub').read_text()}")

    def login_files(self, port):
        """What a host needs so that this site can log in."""
        return {
            "etc/ssh/site_key": (self.folder / "host-key").read_text(),
            "etc/ssh/authorized": (self.folder / "key.pub").read_text(),
            "etc/ssh/sshd_config": f"Port {port}\nHostKey /etc/ssh/site_key\nAuthorizedKeysFile "
            "/etc/ssh/authorized\n",
        }

    def spec(self, pool, hosts=None, more=""):
        names = json.dumps(hosts or [host.name for host in self.hosts])
        head = 'name = "test"\nknown_good = "known-good.toml"\n[ssh]\nconfig = "ssh_config"\n'
        (self.folder / "cluster.toml").write_text(f"{head}{more}[pools.gpu]\nhosts = {names}\n{pool}\n")

    def __call__(self, *arguments, **options):
        return gpuyard(*arguments, **{"cwd": self.folder, "timeout": 1500, **options})

    def start(self, *arguments, prefix=()):
        """The process, and the file that takes all its output."""
        log = self.folder / "output.log"
        with log.open("w") as output:
            command = [*prefix, GPUYARD, *arguments]
            return subprocess.Popen(
                command,
                cwd=self.folder,
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=output,
                preexec_fn=allow_ctrl_c,
            ), log

    def outcomes(self, *arguments):
        """Each host's state and detail."""
        result = self(*arguments, "--yes", "--json")
        assert result.stdout, result.stderr
        self.last_output = result.stdout + result.stderr
        found = {each["host"]: (each["state"], each["detail"]) for each in json.loads(result.stdout)["hosts"]}
        assert result.returncode == any(state not in ("changed", "unchanged") for state, _ in found.values())
        return found

    def must(self, state, *arguments):
        found = self.outcomes(*arguments)
        assert {each for each, _ in found.values()} == {state}, self.last_output

    def close(self):
        for host in self.hosts:
            host.stop()


class SshHost:
    def __init__(self, site, name):
        self.site, self.name = site, name
        self.prefix = []
        site.hosts.append(self)

    def attempt(self, script):
        command = [
            *self.prefix,
            "ssh",
            "-F",
            self.site.folder / "ssh_config",
            "-oBatchMode=yes",
            "-oConnectTimeout=10",
        ]
        return subprocess.run(
            [*command, self.name, "sudo sh -e"], input=script, capture_output=True, text=True
        )

    def sh(self, script):
        result = self.attempt(script)
        assert result.returncode == 0, result.stdout + result.stderr
        return result.stdout

    def boot_id(self):
        return self.attempt(
            "systemctl is-system-running --wait > /dev/null || :; cat /proc/sys/kernel/random/boot_id"
        ).stdout

    def reboot(self):
        before = self.boot_id()
        self.attempt("systemctl --no-block reboot")
        until(lambda: self.boot_id() not in ("", before), timeout_s=600)

    def checksums(self):
        return self.sh(
            "find /etc /usr/local -type f -exec sha256sum {} + -o -type l -printf '%p %l\\n' | sort -k2"
        )


class Container(SshHost):
    def __init__(
        self, site, root, name, mirror=None, gpus=("2330",), switches=0, files=None, prefix=(), binds=()
    ):
        super().__init__(site, name)
        self.prefix = list(prefix)
        self.folder = site.folder / name
        machine = self.machine = FakeMachine(self.folder)
        for number, device in enumerate([*gpus, *["22a3"] * switches]):
            machine.pci(
                f"0000:{number + 0x17:02x}:00.0", f"10de:{device}", "0680" if device == "22a3" else "0302"
            )
        for driver in ("nvidia", "nouveau"):
            (self.folder / "sys/bus/pci/drivers" / driver).mkdir(parents=True)
        port = self.port = free_port()
        site.admit(name, port)
        content = {
            **site.login_files(port),
            "etc/hostname": name,
            "etc/hosts": f"127.0.0.1 localhost {name}\n",
            "etc/apt/sources.list": f"deb [trusted=yes] http://{mirror.address}/debian /\n" if mirror else "",
            "etc/systemd/system/hardware.service": _HARDWARE_UNIT,
            "etc/systemd/system/sysinit.target.d/hardware.conf": "[Unit]\nWants=hardware.service\n",
            "usr/local/sbin/modprobe": (_HERE / "stand_ins/modprobe").read_text(),
            f"usr/lib/modules/{KERNEL}/kernel/.keep": "",
            **(files or {}),
        }
        content["etc/ssh/sshd_config"] += "ListenAddress 127.0.0.1\n"
        for path, text in content.items():
            target = self.folder / "upper" / path
            target.parent.mkdir(parents=True, exist_ok=True)
            target.write_text(text)
            target.chmod(0o755 if text.startswith("#!") else 0o600 if "site_key" in path else 0o644)
        hierarchy = next(
            Path(line.split()[1])
            for line in Path("/proc/mounts").read_text().splitlines()
            if " cgroup2 " in line
        )
        self._cgroup = hierarchy / f"gpuyard-test-{os.getpid()}-{port}"
        self._cgroup.mkdir()
        # This checkout's gpuyard, for what has to run on the host itself.
        shared = {sys.prefix, sys.base_prefix, str(_HERE.parents[1] / "src"), *map(str, binds)} - {"/usr"}
        options = [f"--bind-ro={path}" for path in shared]
        options.append(f"--bind-ro={(LAB.folder / 'bin/containerd').resolve()}:/usr/bin/containerd")
        with (self.folder / "console.log").open("w") as log:
            command = [*self.prefix, _HERE / "boot.sh", root, self.folder, name, self._cgroup, *options]
            self._process = subprocess.Popen(command, stdout=log, stderr=log)

    def wait(self):
        until(lambda: self.boot_id() or self._process.poll() is not None)
        assert self._process.poll() is None, (self.folder / "console.log").read_text()
        return self

    def stop(self):
        (self._cgroup / "cgroup.kill").write_text("1")
        self._process.wait()
        until(lambda: "populated 0" in (self._cgroup / "cgroup.events").read_text())
        for folder, _, _ in os.walk(self._cgroup, topdown=False):
            os.rmdir(folder)
        shutil.rmtree(self.folder)
