"""A private network with bare hosts, and their administrator's machine. Nothing leads out of it."""

import json
import os
import shutil
import subprocess
from pathlib import Path

from tests.cluster.cgroups import end_cgroups, make_cgroups, missing_cgroups
from tests.cluster.driver import BRANCH
from tests.cluster.host import BareHost
from tests.hosts.site import Site, allow_ctrl_c
from tests.support.command import GPUYARD
from tests.support.waiting import until
from tests.tools.system_packages import missing_program
from tests.tools.table import CLUSTER_HOST, CONDA, missing_root

PROGRAMS = ("/usr/include/stdio.h", "gcc", "ip", "ssh", "ssh-keygen", "systemd-nspawn")

_NETWORK = "10.77.0"
# It holds the network, and ends with its cgroup. No DNS server is there, and each query is told so at once.
_SWITCH = f"""
while read -r cgroup; do echo $$ > "$cgroup/cgroup.procs"; done < "$0/cgroups"
exec unshare --net sh -ec 'ip link set lo up; ip link add room address 02:00:00:00:00:01 type bridge
ip address add {_NETWORK}.1/24 dev room; ip link set room up
echo 0 > /proc/sys/net/ipv4/icmp_ratelimit; exec sleep infinity'
"""


def missing_for_room(programs=PROGRAMS):
    return missing_root() or missing_cgroups() or missing_program(*programs)


def end_room(state):
    """Ends the hosts and the network of the room with this state folder, whichever process made it."""
    for listing in sorted(state.glob("*/cgroups")):
        end_cgroups(listing.parent)


class MachineRoom(Site):
    """`folder` is the administrator's working folder."""

    ADDRESS = f"{_NETWORK}.1"
    SPARE_ADDRESS = f"{_NETWORK}.100"
    # The hosts share this machine's kernel and disk, and may not change what is machine-wide.
    SETTINGS = """
[kubernetes.kubelet]
failSwapOn = false
oomScoreAdj = 0
imageGCHighThresholdPercent = 100
evictionHard = { "memory.available" = "100Mi" }

[kubernetes.kube_proxy]
oomScoreAdj = 0
conntrack = { maxPerCore = 0, min = 0 }

[kubernetes.containerd]
restrict_oom_score_adj = true
disable_apparmor = true
"""

    def __init__(self, folder, state=None):
        folder.mkdir(parents=True, exist_ok=True)
        super().__init__(folder)
        self.state = state or folder.with_name(f"{folder.name}.room")
        self.home = self.state / "home"
        subprocess.run(["mkdir", "-p", self.state / "switch", self.state / "administrator"], check=True)
        subprocess.run(["cp", "-a", CLUSTER_HOST.folder / "root/home", self.home], check=True)
        self.variables = {
            "HOME": str(self.state / "administrator"),
            "PATH": f"{GPUYARD.parent}:/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin",
            "LANG": "C.UTF-8",
        }
        make_cgroups(self.state / "switch", f"gpuyard-test-{os.urandom(4).hex()}-switch")
        quiet = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.DEVNULL)
        command = ["sh", "-ec", _SWITCH, self.state / "switch"]
        self.switch = subprocess.Popen(command, start_new_session=True, **quiet)
        until(lambda: Path(f"/proc/{self.switch.pid}/comm").read_text() == "sleep\n")
        self.prefix = [shutil.which("nsenter"), f"--net=/proc/{self.switch.pid}/ns/net"]

    def add_hosts(self, count, gpus=2, has_driver=True, kind=BareHost):
        added = []
        for number in range(len(self.hosts) + 1, len(self.hosts) + count + 1):
            name, address = f"gpu{number:02}", f"{_NETWORK}.{10 + number}"
            self.admit(name, 22, address=address)
            added.append(kind(self, name, address, gpus, has_driver))
            added[-1].start()
        for host in added:
            host.wait()
        return added

    def write_spec(self, hosts=None, kubernetes='control_plane = ["gpu01"]', more=""):
        """`more` goes at the end, after the pool's own keys."""
        names = json.dumps([getattr(host, "name", host) for host in hosts or self.hosts])
        head = f'name = "test"\n\n[ssh]\nconfig = "ssh_config"\n\n[kubernetes]\n{kubernetes}\n{self.SETTINGS}'
        pool = f"[pools.gpu]\nhosts = {names}\ndriver = {{ branch = {BRANCH} }}"
        (self.folder / "cluster.toml").write_text(f"{head}\n{pool}\n{more}\n")

    def run(self, *command, **options):
        """As the administrator."""
        options = {
            "stdin": None if "input" in options else subprocess.DEVNULL,
            "capture_output": True,
            "text": True,
            "cwd": self.folder,
            "env": self.variables,
            "timeout": 900,
            **options,
        }
        return subprocess.run([*self.prefix, *map(str, command)], **options)

    def gpuyard(self, *arguments, **options):
        return self.run("gpuyard", *arguments, **options)

    __call__ = gpuyard

    def start(self, *command):
        """The process, and the file that takes all its output."""
        log = self.state / f"output-{os.urandom(4).hex()}.log"
        with log.open("w") as output:
            streams = {"stdin": subprocess.DEVNULL, "stdout": output, "stderr": output}
            command = [*self.prefix, *map(str, command)]
            options = {"cwd": self.folder, "env": self.variables, "preexec_fn": allow_ctrl_c}
            return subprocess.Popen(command, **streams, **options), log

    @property
    def kubeconfig(self):
        return self.state / "administrator/.config/gpuyard/clusters/test/kubeconfig"

    def kubectl(self, *arguments, check=True):
        result = self.run(CONDA.folder / "bin/kubectl", f"--kubeconfig={self.kubeconfig}", *arguments)
        assert not (check and result.returncode), result.stderr
        return result.stdout

    def report(self):
        pods = self.kubectl("--request-timeout=10s", "get", "nodes,pods", "-A", "-o=wide", check=False)
        return "".join(host.report() for host in self.hosts) + pods

    def close(self):
        for host in self.hosts:
            host.power_off()
            # Each holds a gigabyte of programs and images.
            shutil.rmtree(host.folder)
        end_room(self.state)
        self.switch.wait()
