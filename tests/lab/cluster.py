"""A real Kubernetes cluster in private namespaces, and gpuyard agents on its nodes."""

import json
import os
import subprocess
from pathlib import Path

from tests.support.waiting import until
from tests.support.yard import GPUYARD

SCRIPTS = Path(__file__).parent


class Lab:
    def __init__(self, state, tools):
        self.state = state
        self._tools = tools
        self._agents = {}

    def up(self, nodes):
        subprocess.run(
            [SCRIPTS / "up.sh", self.state, str(nodes)], env={**os.environ, "TOOLS": self._tools}, check=True
        )

    def down(self):
        subprocess.run([SCRIPTS / "down.sh", self.state], check=True)
        for agent in self._agents.values():
            agent.wait()

    def kubectl(self, *arguments, input=None):
        result = subprocess.run(
            [self.state / "kubectl", *arguments], input=input, capture_output=True, text=True
        )
        assert result.returncode == 0, result.stderr
        return result.stdout

    def get(self, kind, name):
        return json.loads(self.kubectl("get", kind, name, "-o", "json"))

    def labels(self, node):
        return self.get("node", node)["metadata"]["labels"]

    def allocatable(self, node, resource):
        return int(self.get("node", node)["status"]["allocatable"].get(resource, 0))

    def on_node(self, node, script):
        subprocess.run([self.state / node / "in", "sh", "-ec", script], check=True)

    def agent_command(self, node, snapshot, name=None, kubeconfig=None):
        options = [
            "--node",
            name or node,
            "--kubeconfig",
            kubeconfig or self.state / "kubeconfig",
            "--interval",
            "1",
        ]
        return [self.state / node / "in", "env", f"GPUYARD_SNAPSHOT={snapshot}", GPUYARD, "agent", *options]

    def start_agent(self, node, snapshot, **options):
        enter, *command = self.agent_command(node, snapshot, **options)
        with self.agent_log(node).open("w") as log:
            recorded = [enter, "sh", "-c", 'echo $$ > /run/agent.pid; exec "$@"', "sh", *command]
            self._agents[node] = subprocess.Popen(recorded, stderr=log)
        until(
            lambda: "registered" in self.agent_log(node).read_text() or self._agents[node].poll() is not None
        )
        assert self._agents[node].poll() is None, self.agent_log(node).read_text()

    def stop_agent(self, node):
        self.on_node(node, "kill $(cat /run/agent.pid)")
        return self._agents[node].wait()

    def agent_log(self, node):
        return self.state / f"log/agent-{node}.log"

    def create_pod(self, name, script, limits, selector):
        container = {
            "name": "main",
            "image": "localhost/busybox:1",
            "imagePullPolicy": "Never",
            "command": ["sh", "-c", script],
            "resources": {"limits": limits},
        }
        spec = {"containers": [container], "nodeSelector": selector, "restartPolicy": "Never"}
        pod = {"apiVersion": "v1", "kind": "Pod", "metadata": {"name": name}, "spec": spec}
        spec["terminationGracePeriodSeconds"] = 0
        self.kubectl("create", "-f", "-", input=json.dumps(pod))

    def report_of(self, name):
        """The pod's node, and the lines that it printed before `done`."""
        until(lambda: self.get("pod", name)["status"]["phase"] != "Pending", timeout_s=120)
        pod = self.get("pod", name)
        assert pod["status"]["phase"] != "Failed", pod["status"]
        log = until(lambda: (text := self.kubectl("logs", name)).endswith("done\n") and text)
        return pod["spec"]["nodeName"], log.splitlines()[:-1]
