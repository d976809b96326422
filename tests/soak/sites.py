"""The two places where a soak runs, each with its hosts and the parts that can be killed."""

import os
import signal
import subprocess
from functools import partial

from gpuyard.health.record import FILE_NAME, load
from tests.lab.cluster import SCRIPTS
from tests.lab.cluster_yard import BUSYBOX, ClusterYard
from tests.support.repairable import RepairableHost
from tests.support.yard import GPUYARD, Yard
from tests.tools.table import LAB

# How often each kind comes. In a `crash` the job fails first, and the fault is logged a moment later.
GPU_FAULTS = {"fatal": 55, "crash": 15, "harmless": 19, "incurable": 1}
# The limits exist to stop at a fault rate like this one.
SETTINGS = 'repair = "reset"\nmax_gpu_faults = 1000\n'
LIMITS = "[repair_limits]\nat_once = 8\ntries = 100000\nrelapse_hours = 0\nbreaker_minutes = 0\n"


class Host(RepairableHost):
    def __init__(self, folder, name, gpus, in_pods):
        super().__init__(folder / "root", gpus)
        self.name, self._record = name, folder / "state" / FILE_NAME
        self.variables["GPUYARD_STATE"] = str(folder / "state")
        self.cards = [f"GPU-stand-in-{index}" for index in range(gpus)] if in_pods else self.addresses
        """What a job calls each card."""

    def in_service(self):
        """The cards that work, and that gpuyard's record has nothing against."""
        sound = [index for index in range(len(self.addresses)) if not self.is_broken(index)]
        record = load(self._record)
        out = {*record.boot.xids, *(case.address for case in record.repairs.cases if case.state != "closed")}
        return [index for index in sound if self.addresses[index] not in out]


class Program:
    """A process of gpuyard that is started again as soon as it has been killed, as systemd would do."""

    def __init__(self, log, command, variables, ready_text, pid_of=lambda process: process.pid):
        self.log, self._command, self._variables = log, command, variables
        self._ready_text, self._pid_of = ready_text, pid_of
        self._start()

    def _start(self):
        with self.log.open("a") as log:
            self._offset = log.tell()
            options = {"stdin": subprocess.DEVNULL, "stderr": log, "env": os.environ | self._variables}
            self._process = subprocess.Popen(self._command, **options)

    def is_up(self):
        text = self.log.read_bytes()[self._offset :].decode(errors="replace")
        assert self._process.poll() is None, f"{self.log.name} has ended by itself:\n{text[-3000:]}"
        return self._ready_text in text

    def stop(self, number=signal.SIGKILL):
        if self._process.poll() is None:
            os.kill(self._pid_of(self._process), number)
            self._process.wait()

    def kill(self):
        self.stop()
        self._start()


def _only_child(process):
    """`nsenter` forks to enter a node's pid namespace."""
    return int(subprocess.check_output(["pgrep", "-P", str(process.pid)]))


class Kubelet:
    """The lab starts it again after a second."""

    def __init__(self, lab, node):
        self._lab, self._node, self._offset = lab, node, 0
        self._log = lab.state / f"log/kubelet{node[1:]}.log"

    def is_up(self):
        with self._log.open("rb") as log:
            log.seek(self._offset)
            return b"Started kubelet" in log.read()

    def kill(self):
        self._offset = self._log.stat().st_size
        self._lab.restart_kubelet(self._node)


class ApiServer:
    def __init__(self, lab):
        self._lab, self._restart = lab, None

    def is_up(self):
        assert not (self._restart and self._restart.poll()), "the API server did not start again"
        return not self._restart or self._restart.poll() == 0

    def kill(self):
        self._lab.control("stop-apiserver")
        command = ["sh", "-c", 'sleep 1; "$@"', "sh", SCRIPTS / "up.sh", self._lab.state, "start-apiserver"]
        environment = os.environ | {"TOOLS": str(LAB.folder)}
        self._restart = subprocess.Popen(command, env=environment, stdout=subprocess.DEVNULL)

    def stop(self):
        if self._restart:
            self._restart.wait()


class OneMachine:
    weights = GPU_FAULTS | {"server": 10}
    shell, jobs_at_once, job_seconds = "bash", 8, (1, 6)
    requests = ({"gpus": 1}, {"gpus": 2}, {"gpus": 1, "tasks": "1-3"})

    def __init__(self, folder):
        self.hosts = [Host(folder, os.uname().nodename, gpus=12, in_pods=False)]
        self.yard = Yard(folder / "yard", None, f"slots = 64\nkill_grace_s = 1\n{SETTINGS}{LIMITS}")
        self.yard.client.request_once = partial(self.yard.client.request_once, start=False)
        self.shared, variables = self.yard.folder, self.yard.variables | self.hosts[0].variables
        self.parts = {"server": [Program(folder / "server.log", [GPUYARD, "serve"], variables, "serving")]}

    def close(self):
        self.parts["server"][0].stop(signal.SIGTERM)
        self.yard.close()


class Cluster:
    weights = GPU_FAULTS | {"server": 3, "agent": 3, "kubelet": 2, "api": 1}
    shell, jobs_at_once, job_seconds = "sh", 6, (3, 15)
    requests = (
        {"gpus": 1},
        {"gpus": 1},
        {"gpus": 1, "nodes": 2, "every_host": True},
        {"gpus": 1, "tasks": "1-2"},
    )

    def __init__(self, folder, lab):
        modes = {"n1": "dra", "n2": "device-plugin", "n3": "dra"}
        self._lab, self.hosts = lab, [Host(folder / node, node, gpus=6, in_pods=True) for node in modes]
        self.yard = ClusterYard(lab, folder / "yard")
        self.yard.home.config.write_text(SETTINGS + self.yard.config(LIMITS))
        self.shared = self.yard.shared
        serve = [lab.state / "in", GPUYARD, "serve", "--kubeconfig", self.yard.kubeconfig, "--image", BUSYBOX]
        self.parts = {
            "server": [Program(folder / "server.log", serve, self.yard.variables, "serving")],
            "agent": [self._agent(folder, host, modes[host.name]) for host in self.hosts],
            "kubelet": [Kubelet(lab, node) for node in modes],
            "api": [ApiServer(lab)],
        }

    def _agent(self, folder, host, mode):
        options = ["--node", host.name, "--kubeconfig", self._lab.state / "agent-kubeconfig", "--mode", mode]
        command = [self._lab.state / host.name / "in", GPUYARD, "agent", *options]
        # The agent follows this link on its node, whose /run is its own.
        (host.root / "run/containerd").symlink_to("/run/containerd")
        return Program(folder / f"agent-{host.name}.log", command, host.variables, "registered", _only_child)

    def close(self):
        self.parts["api"][0].stop()
        self.parts["server"][0].stop(signal.SIGTERM)
        self._lab.kubectl("delete", "pods,resourceclaims", "--all")
        # The server deletes these a little after their jobs' end.
        self._lab.kubectl("delete", "secrets", "-l", "gpuyard.io/server")
        for agent in self.parts["agent"]:
            agent.stop(signal.SIGTERM)
        for host in self.hosts:
            subprocess.run(self._lab.agent_command(host.name, "", "--withdraw"), check=True)
        self._lab.kubectl("delete", "deviceclass", "gpu.gpuyard.io", "--ignore-not-found")
        self.yard.close()
