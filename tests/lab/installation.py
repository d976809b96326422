"""What `gpuyard up` does after a cluster is formed, on two of the lab's nodes."""

import ctypes
import json
import os
import select
import socket
import socketserver
import subprocess
import threading
from contextlib import suppress

from gpuyard.common.host_names import Target
from gpuyard.deploy.settings import queue_rules
from gpuyard.deploy.site import Host, Site
from gpuyard.remote.transport import Transport, run_process
from gpuyard.spec.load import check_text
from tests.support import image
from tests.support.machines import FakeMachine
from tests.support.yard import GPUYARD
from tests.tools.table import LAB

SPEC = """
name = "lab"
[pools.train]
gpu = "T4"
hosts = ["n3"]
agent.mode = "{mode}"
# Without a DaemonSet, n2 needs no image of gpuyard.
[pools.other]
hosts = ["n2"]
agent.kubeconfig = "/etc/gpuyard/kubeconfig"

[queue]
address = "10.77.0.1"
chart.extraEnv = [{{name = "GPUYARD_SNAPSHOT", value = "/host{machine}"}}, {api}]
chart.server.extraEnv = [{api}]
[queue.settings]
kubernetes.cpus_per_slot = 0.25
projects.vision.groups = ["nobody-is-in-this"]
users.root = {{uid = 0, subjects = ["system:serviceaccount:default:admin"]}}
[queue.settings.users.user1]
uid = 4001
groups.vision = 5000
subjects = ["system:serviceaccount:default:trainer"]
projects = ["vision"]
"""
# The lab has no kube-proxy to lead to the API server.
API = """{name = "KUBERNETES_SERVICE_HOST", value = "10.77.0.1"},
    {name = "KUBERNETES_SERVICE_PORT", value = "6443"}"""
URL = "https://10.77.0.1:30750"


class NodeTransport(Transport):
    def __init__(self, lab, node):
        super().__init__(Target(node))
        self._enter = str(lab.state / node / "in")

    def _execute(self, command, stdin, timeout_s):
        return run_process([self._enter, *command], stdin, timeout_s)


class NodePort(socketserver.ThreadingTCPServer):
    """Stands in for kube-proxy: it leads the Service's node port to its endpoint."""

    daemon_threads = allow_reuse_address = True

    def __init__(self, lab):
        super().__init__(("10.77.0.1", 30750), None, bind_and_activate=False)
        self._lab, self._endpoint, is_bound = lab, None, threading.Event()
        threading.Thread(target=self._serve, args=[is_bound], daemon=True).start()
        assert is_bound.wait(60)

    def _serve(self, is_bound):
        with open(f"/proc/{(self._lab.state / 'pids/1-net').read_text().split()[0]}/ns/net") as network:
            assert ctypes.CDLL(None).setns(network.fileno(), 0) == 0
        self.socket.close()
        self.socket = socket.create_server(self.server_address)
        is_bound.set()
        self.serve_forever(0.1)

    def _connect(self):
        with suppress(OSError, TypeError):
            return socket.create_connection(self._endpoint, 1)
        listing = self._lab.kubectl("get", "services,endpointslices", "-n", "gpuyard", "-o", "json")
        service, endpoints = json.loads(listing)["items"]
        assert service["spec"]["ports"][0]["nodePort"] == self.server_address[1]
        self._endpoint = endpoints["endpoints"][0]["addresses"][0], endpoints["ports"][0]["port"]
        return socket.create_connection(self._endpoint, 1)

    def finish_request(self, request, _):
        with suppress(OSError, LookupError, TypeError, ValueError), self._connect() as pod:
            pod.settimeout(None)
            other = {request: pod, pod: request}
            while data := (ready := select.select(list(other), [], [])[0][0]).recv(1 << 16):
                other[ready].sendall(data)


class Installation:
    """Both nodes have the account user2, and share /media. Their /media/scratch only look alike."""

    def __init__(self, lab, folder, archive):
        self.lab, self.folder, self.shared = lab, folder, folder / "shared"
        self.variables = {
            "XDG_CONFIG_HOME": str(folder / "config"),
            "XDG_STATE_HOME": str(folder / "state"),
            "HOME": str(folder),
            "SUDO_USER": "user2",
        }
        lab.import_image("n3", archive)
        self.machine = FakeMachine(folder / "machine", real_nodes=True)
        for bus in ("04", "05"):
            self.machine.nvidia(f"0000:{bus}:00.0", "1eb8", "Tesla T4", 15360)
        self.shared.mkdir()
        os.chown(self.shared, 4002, 4002)
        with open("/etc/passwd") as own:
            (folder / "passwd").write_text(f"{own.read()}user2:x:4002:4002::/media:/bin/sh\n")
        for node in ("n2", "n3"):
            lab.on_node(node, f"mount --bind {self.shared} /media; mount --bind {folder}/passwd /etc/passwd")
            lab.on_node(
                node, "mkdir -p /run/scratch /media/scratch; mount --bind /run/scratch /media/scratch"
            )
        self._port = NodePort(lab)

    def close(self):
        self._port.shutdown()
        self._port.server_close()
        for node in ("n2", "n3"):
            self.lab.on_node(node, "umount /media/scratch /media /etc/passwd")

    def spec(self, mode="dra"):
        checked = check_text(
            SPEC.format(mode=mode, machine=self.machine.root, api=API), self.folder, queue_rules
        )
        assert checked.spec, checked.problems
        return checked.spec

    def site(self, tag=image.TAG, nodes=("n3", "n2")):
        pools = {"n3": "train", "n2": "other", "n1": "other"}
        hosts = [Host(node, pools[node], node, NodeTransport(self.lab, node)) for node in nodes]
        own_image, kubeconfig = f"{image.NAME}:{tag}", self.lab.state / "kubeconfig"
        return Site(kubeconfig, LAB.folder / "bin/helm", own_image, "localhost/busybox:1", hosts)

    def helm(self, *arguments):
        options = ["--kubeconfig", self.lab.state / "kubeconfig", "--namespace=gpuyard"]
        return [self.lab.state / "in", LAB.folder / "bin/helm", *options, *arguments]

    def history(self):
        return [
            each["status"]
            for each in json.loads(subprocess.check_output(self.helm("history", "gpuyard", "-ojson")))
        ]

    def sh(self, script, **variables):
        """As the administrator, on a machine that has the hosts' /media."""
        path = f"{GPUYARD.parent}:{LAB.folder}/bin:{os.environ['PATH']}"
        script = f"mount --bind {self.shared} /media; cd /media; {script}"
        command = [self.lab.state / "in", "unshare", "--mount", "sh", "-ec", script]
        environment = {**os.environ, "PATH": path, **variables}
        return subprocess.run(
            command, env=environment, stdin=subprocess.DEVNULL, capture_output=True, text=True
        )

    def out(self, script, **variables):
        result = self.sh(script, **variables)
        assert result.returncode == 0, result.stdout + result.stderr
        return result.stdout
