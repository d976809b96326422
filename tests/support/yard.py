"""Driving the installed `gpuyard` command as a user does."""

import json
import os
import signal
import subprocess
import sys

from gpuyard.client.connection import Connection, stop_server
from gpuyard.jobs.home import Home
from gpuyard.jobs.spool import Spool
from tests.support.command import GPUYARD, gpuyard
from tests.support.stores import prepare_database
from tests.support.waiting import is_running, until

HOLD = 'echo "$GPUYARD_GPUS"; echo x >> "$0.runs"; until [ -s "$0" ]; do sleep 0.05; done; exit $(cat "$0")'


def assert_refused(result, *words):
    """Exit 1 with one line that has the words. The notice of simulated hardware does not count."""
    lines = [line for line in result.stderr.splitlines() if "simulated hardware" not in line]
    assert (result.returncode, result.stdout, len(lines)) == (1, "", 1), result.stderr
    for word in words:
        assert word in lines[0]


class Yard:
    """One user's home and server, and the commands that they have left running."""

    def __init__(self, folder, snapshot, config="slots = 16"):
        self.folder = folder
        self.home = Home(folder / "home")
        self.home.path.mkdir(parents=True)
        self.home.config.write_text(config)
        prepare_database(self.home.database)
        self.client = Connection(self.home, snapshot and str(snapshot))
        self.variables = {"GPUYARD_HOME": str(self.home.path), "GPUYARD_SNAPSHOT": str(snapshot or "")}
        self._processes = []

    def _options(self, variables, options):
        return {"env": {**os.environ, **self.variables, **(variables or {})}, "cwd": self.folder, **options}

    def __call__(self, *arguments, variables=None, **options):
        return gpuyard(*arguments, **self._options(variables, options))

    def sh(self, script, variables=None, **options):
        """A line for bash, with the commands that gpuyard installs first on its PATH."""
        variables = {
            "PATH": f"{GPUYARD.parent}:{os.environ['PATH']}",
            "HOME": str(self.folder),
            **(variables or {}),
        }
        options = {
            "stdin": subprocess.DEVNULL,
            "capture_output": True,
            "text": True,
            "timeout": 120,
            **options,
        }
        return subprocess.run(["bash", "-c", script], **self._options(variables, options))

    def out(self, script, **options):
        result = self.sh(script, **options)
        assert result.returncode == 0, result.stdout + result.stderr
        return result.stdout

    def reconfigure(self, config):
        self.home.config.write_text(config)
        self.client.request("POST", "/v1/server/reload")

    def submit(self, name, script=HOLD, **fields):
        """Through the API, which is quicker than a command. By default it runs until `release`."""
        job = {"name": name, "command": ["/bin/sh", "-c", script, name], "cwd": str(self.folder)}
        return self.client.submit({**job, **fields})

    def start(self, *arguments, variables=None, program=GPUYARD, **options):
        options = {
            "stdin": subprocess.DEVNULL,
            "stdout": subprocess.PIPE,
            "stderr": subprocess.PIPE,
            "text": True,
            **options,
        }
        self._processes.append(
            subprocess.Popen([program, *map(str, arguments)], **self._options(variables, options))
        )
        return self._processes[-1]

    def serve(self, *arguments):
        log = self.folder / "serve.log"
        with log.open("w") as output:
            server = self.start("serve", *arguments, stderr=output)
        until(lambda: "serving" in log.read_text() or server.poll() is not None)
        assert server.poll() is None, log.read_text()
        return server

    def environment_of(self, *arguments, variables=None):
        program = "import json, os; print(json.dumps(dict(os.environ)))"
        result = self("run", *arguments, "--", sys.executable, "-c", program, variables=variables)
        assert result.returncode == 0, result.stderr
        return json.loads(result.stdout)

    def hold(self, name, *arguments):
        """Queue a job that prints its GPUs, runs until `release`, and exits with the status given there."""
        process = self.start("run", "--name", name, *arguments, "--", "sh", "-c", HOLD, name)
        until(lambda: self.home.socket.exists() and self.job(name))
        return process

    def release(self, name, status=0):
        (self.folder / name).write_text(str(status))

    def runs(self, name):
        path = self.folder / f"{name}.runs"
        return len(path.read_text().split()) if path.exists() else 0

    def jobs(self):
        return self.client.request("GET", "/v1/jobs?all=true")["jobs"]

    def job(self, name):
        return next((job for job in self.jobs() if job["name"] == name), None)

    def wait_for(self, name, state):
        return until(lambda: (job := self.job(name)) and job["state"] == state and job)

    def kill_server(self):
        pid = self.client.request("GET", "/v1/server")["pid"]
        os.kill(pid, signal.SIGKILL)
        until(lambda: not is_running(pid))

    def close(self):
        for process in self._processes:
            with process:
                process.kill()
        stop_server(self.home)
        for folder in self.home.spool.glob("[0-9]*"):
            job, task, attempt = map(int, folder.name.split("."))
            spool = Spool(self.home.spool, job, attempt, task)
            if (control := spool.open_control()) is not None:
                os.write(control, bytes([signal.SIGKILL]))
                os.close(control)
                until(lambda spool=spool: not spool.has_shepherd())
