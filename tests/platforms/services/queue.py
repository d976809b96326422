"""A remote queue's nodes, whose jobs end by the tests' clock. tests/lab has the same with a real queue."""

import base64
import re
import subprocess
import sys
from functools import partial

from gpuyard.batch.admission.request import JobOptions
from tests.platforms.services.loopback import Service


class Queue(Service):
    def __init__(self, clock):
        super().__init__(clock)
        self.machines = list
        """Lists the nodes that the cluster has now."""
        self.busy_until, self.drained, self.without_gpus = {}, {}, set()
        self.were_drained, self.jobs = set(), []
        self.environment_of = lambda node: None
        """None if the jobs' image has no Python."""
        self.killed = set()
        """The nodes that went while a job ran there."""

    def route(self, request):
        if found := re.fullmatch("/v1/jobs/([0-9]+)/output", request.path):
            return "output", lambda: self.jobs[int(found[1])]
        action = {"/v1/nodes": self.nodes, "/v1/nodes/actions": self.act, "/v1/jobs": self.submit}[
            request.path
        ]
        return action.__name__, partial(action, **request.body)

    def submit(self, command, **options):
        """Runs the job at once, with the environment that its node has."""
        (node,) = JobOptions.among(options).hosts
        status, output = 127, b""
        if (variables := self.environment_of(node)) is not None:
            done = subprocess.run([sys.executable, *command[1:]], env=variables, capture_output=True)
            status, output = done.returncode, done.stdout
        job = {"state": "failed" if status else "succeeded", "exit_status": status}
        self.jobs.append(
            {"job": job, "ended": True, "stdout": base64.b64encode(output).decode(), "stderr": ""}
        )
        return {"id": len(self.jobs) - 1}

    def nodes(self):
        present, busy = self.machines(), {name for name, end in self.busy_until.items() if self.clock() < end}
        self.killed |= busy - set(present)
        states = {
            (True, True): "draining",
            (True, False): "drained",
            (False, True): "busy",
            (False, False): "idle",
        }
        return {
            "nodes": [
                {
                    "name": name,
                    "state": states[name in self.drained, name in busy],
                    "reason": self.drained.get(name),
                    "tasks": int(name in busy),
                    "slots": 8 * (name in present),
                    "gpus": [
                        {
                            "id": "0",
                            "mig": None,
                            "free": int(name not in busy),
                            "problem": "Xid 79" if name in self.without_gpus else None,
                        }
                    ],
                }
                for name in {*present, *self.drained}
            ]
        }

    def act(self, action, nodes, reason):
        for name in nodes:
            if action == "drain":
                self.drained[name] = reason
                self.were_drained.add(name)
            else:
                del self.drained[name]
        return {"nodes": []}
