"""From an empty account through `up`, a job and a pool's replacement to `down`, as a user would go."""

import json
import os
import subprocess
from pathlib import Path

from tests.support.waiting import until
from tests.support.yard import GPUYARD

_GUARD = """
from tests.platforms.guard import Guard
guard = Guard()
guard.addresses = {addresses!r}
guard.install()
"""
_JOB = "until [ -e /tmp/end ]; do sleep 0.2; done"
_STEP_S = 900


class Administrator:
    """Every Python that they start, a kubeconfig's plugin too, can reach only `addresses`."""

    def __init__(self, folder, bundle, addresses, variables):
        self.folder, self._bundle, self._logs = folder / "work", bundle, folder / "logs"
        for name in ("work", "logs", "user", "guard"):
            (folder / name).mkdir()
        (folder / "guard/sitecustomize.py").write_text(_GUARD.format(addresses=set(addresses)))
        self.home = folder / "user"
        self._variables = {
            "HOME": str(self.home),
            "PYTHONPATH": f"{folder / 'guard'}:{Path(__file__).parents[2]}",
            "NO_GCE_CHECK": "true",
            "LANG": "C.UTF-8",
            **variables,
            "PATH": ":".join([variables.get("PATH", str(folder)), str(GPUYARD.parent), os.defpath]),
        }

    def start(self, *command):
        log = self._logs / f"{len(list(self._logs.iterdir())):03}-{command[1].lstrip('-')}"
        with log.open("w") as output:
            streams = {"stdin": subprocess.DEVNULL, "stdout": output, "stderr": output}
            return subprocess.Popen(map(str, command), cwd=self.folder, env=self._variables, **streams), log

    def run(self, *command, status=0):
        process, log = self.start(*command)
        try:
            assert process.wait(_STEP_S) == status, log.read_text()
        finally:
            process.kill()
        return log.read_text()

    def change(self, command, *options):
        return "gpuyard", command, "--yes", *(["--bundle", self._bundle] if self._bundle else []), *options

    def use(self, spec):
        (self.folder / "cluster.toml").write_text(spec)

    def read(self, *arguments):
        return json.loads(self.run("gpuyard", *arguments, "--json"))

    def job(self, job):
        return next(each for each in self.read("jobs", "--all")["jobs"] if each["id"] == job)

    def node_states(self):
        return {each["name"]: each["state"] for each in self.read("nodes")["nodes"] if each["gpus"]}


def live_through_it(user, specs, nodes, contents, gpus="gpu=1"):
    """The first of `specs` has the old pool and the last the new one, whose machines `nodes` names.

    Returns what the replacement has printed.
    """
    (first, *between, last), (old, new) = specs, nodes
    assert contents() == []
    user.use(first)
    said = user.run(*user.change("up"))
    assert "The queue at https://" in said, said
    made = contents()
    assert "to make" not in user.run(*user.change("up"))
    assert contents() == made

    job = int(user.run("qsub", "-terse", "-cwd", "-b", "y", "-l", gpus, _JOB).split()[-1])
    until(lambda: user.job(job)["state"] == "running", timeout_s=300)
    assert user.node_states() == {old: "busy"}
    said = user.run(*user.change("down", "--wait", 1), status=1)
    assert (f"gave up waiting for 1 task on {old}" in said, contents()) == (True, made), said

    for spec in between:
        user.use(spec)
        user.run(*user.change("up"))
    user.use(last)
    process, log = user.start(*user.change("up", "--prune"))
    try:
        until(
            lambda: f"waiting for 1 task on {old}" in log.read_text() or process.poll() is not None, _STEP_S
        )
        assert process.poll() is None, log.read_text()
        assert user.node_states() == {old: "draining", new: "idle"}
        user.run("qsub", "-sync", "y", "-cwd", "-b", "y", "-l", gpus, "true")
        assert user.job(job)["state"] == "running"
        user.run("gpuyard", "exec", job, "--", "touch", "/tmp/end")
        assert process.wait(_STEP_S) == 0, log.read_text()
    finally:
        process.kill()
    assert (user.job(job)["state"], user.node_states()) == ("succeeded", {new: "idle"})

    user.run(*user.change("down"))
    assert contents() == []
    assert not list(user.home.glob(".local/state/gpuyard/clusters/*"))
    assert len(list(user.home.glob(".local/state/gpuyard/backups/*.db"))) == 1
    assert "Nothing to change" in user.run(*user.change("down"))
    return log.read_text()
