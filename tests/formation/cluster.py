"""A cluster on the machine room's hosts, and the checks that the slow tests repeat."""

import json
import time

from gpuyard.bundle.stored import open_bundle
from tests.support.waiting import until

LONG_S = 420
_PORT = 8080
# It tells each caller the address that the call came from.
_SERVER = f"""
import socket
server = socket.create_server(("", {_PORT}))
while True:
    connection, (address, _) = server.accept()
    connection.sendall(address.encode())
    connection.close()
"""
_CLIENT = f"""
import socket, sys
for name in sys.argv[1:]:
    print(socket.create_connection((name, {_PORT}), 5).recv(99).decode())
"""


class Cluster:
    def __init__(self, room, bundle):
        self.room, self.bundle, self._start = room, bundle, time.monotonic()

    def log(self, text):
        print(f"{time.monotonic() - self._start:4.0f} s: {text}", flush=True)

    def gpuyard(self, *arguments, status=0):
        result = self.room.gpuyard(*arguments)
        self.log(f"gpuyard {' '.join(map(str, arguments))}\n{result.stderr}{result.stdout[-1500:]}")
        assert result.returncode == status, self.room.report()
        assert "Traceback" not in result.stderr
        return result

    def up(self, *options, status=0):
        """Each host's state."""
        result = self.gpuyard("up", "--yes", "--json", "--bundle", self.bundle, *options, status=status)
        return {each["host"]: each["state"] for each in json.loads(result.stdout)["hosts"]}

    def start_up(self, until_line):
        """Returns the process once it has printed the line."""
        process, log = self.room.start("gpuyard", "up", "--yes", "--bundle", self.bundle)
        until(lambda: until_line in log.read_text() or process.poll() is not None, LONG_S)
        self.log(f"up has come to: {log.read_text()[-600:]}")
        assert process.poll() is None, self.room.report()
        return process, log

    def kill_up_at(self, line, once=lambda: True):
        process, _ = self.start_up(line)
        until(once)
        process.kill()
        process.wait()

    def get(self, *what):
        return json.loads(
            self.room.kubectl("--request-timeout=10s", "get", "-o=json", *what, check=False) or "{}"
        )

    def nodes(self):
        return {each["metadata"]["name"]: each for each in self.get("nodes").get("items", ())}

    def ready_nodes(self):
        return {
            name
            for name, node in self.nodes().items()
            if {"type": "Ready", "status": "True"}.items() <= _condition(node, "Ready").items()
        }

    def etcd_members(self, host):
        lines = host.sh(
            "kubectl --kubeconfig /etc/kubernetes/admin.conf -n kube-system exec etcd-$(uname -n) -- etcdctl "
            "--cacert /etc/kubernetes/pki/etcd/ca.crt --cert /etc/kubernetes/pki/etcd/peer.crt "
            "--key /etc/kubernetes/pki/etcd/peer.key member list"
        )
        return sorted(line.split(", ")[2] for line in lines.splitlines())

    def eventually(self, condition):
        """Polls more slowly than `until`, since each try starts programs."""
        deadline = time.monotonic() + LONG_S
        while not condition():
            assert time.monotonic() < deadline, self.room.report()
            time.sleep(2)

    def check_pod_network(self, hosts):
        """Each host's pod reaches every other under its own address, and a service by its name."""
        labels = {"app": "probe"}
        image = open_bundle(self.bundle).contents.job_image
        container = {"name": "probe", "image": image, "command": ["python3", "-c", _SERVER]}
        template = {
            "metadata": {"labels": labels},
            "spec": {"containers": [container], "terminationGracePeriodSeconds": 1},
        }
        objects = [
            ("apps/v1", "DaemonSet", {"selector": {"matchLabels": labels}, "template": template}),
            ("v1", "Service", {"selector": labels, "ports": [{"port": _PORT}]}),
        ]
        items = [
            {"apiVersion": version, "kind": kind, "metadata": {"name": "probe"}, "spec": spec}
            for version, kind, spec in objects
        ]
        manifest = self.room.state / "probe.json"
        manifest.write_text(json.dumps({"apiVersion": "v1", "kind": "List", "items": items}))
        self.eventually(lambda: self.room.kubectl("apply", "-f", manifest, check=False))
        self.eventually(lambda: self._pods_connect({host.name for host in hosts}))
        self.log("pods connect")

    def _pods_connect(self, nodes):
        pods = {
            each["metadata"]["name"]: each["status"].get("podIP")
            for each in self.get("pods", "-l=app=probe").get("items", ())
            if each["spec"].get("nodeName") in nodes
        }
        if len(pods) != len(nodes) or not all(pods.values()):
            return False
        for name, address in pods.items():
            command = ("exec", name, "--", "python3", "-c", _CLIENT, *pods.values(), "probe.default.svc")
            seen = self.room.kubectl(*command, check=False).split()
            if seen[:-1] != [address] * len(pods):
                return False
        return True

    def check_job(self):
        def has_run():
            result = self.room.gpuyard(
                "run", "--gpus", "2", "--", "sh", "-c", "ls /dev/nvidia[0-9]", timeout=LONG_S
            )
            self.log(f"a job says: {result.stdout}{result.stderr}")
            return result.returncode == 0 and len(result.stdout.split()) == 2

        # After a reboot, the server may still be starting.
        self.eventually(lambda: self.room.gpuyard("nodes").returncode == 0)
        assert has_run(), self.room.report()


def _condition(node, kind):
    return next((each for each in node["status"]["conditions"] if each["type"] == kind), {})


def journal(host):
    return host.sh("cat /var/lib/gpuyard/journal/*/key").split()
