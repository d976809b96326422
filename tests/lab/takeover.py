"""Two servers on one PostgreSQL database, and one address for their clients, on the lab."""

import re
import signal
import sys
from pathlib import Path

from gpuyard.batch.storage.database import record_address
from tests.lab.cluster_yard import BUSYBOX, ClusterYard
from tests.support.waiting import until
from tests.support.yard import GPUYARD

PORT = 8750


class Pair:
    """Each server has a home of its own, as on two hosts."""

    def __init__(self, lab, folder, url, config=""):
        self.servers = [ClusterYard(lab, folder / name) for name in ("first", "second")]
        self.user = first = self.servers[0]
        self.shared, self._choice = first.shared, folder / "leader-port"
        for each in self.servers:
            each.home.config.write_text(config + first.config())
            record_address(each.home.database, url)
        self.start(first, "serving")
        self.start(self.servers[1], "is a standby")
        self.route_to(first)
        forwarder = [sys.executable, Path(__file__).with_name("forwarder.py"), PORT, self._choice]
        first.start(*forwarder, program=lab.state / "in")
        token = first.client.request("POST", "/v1/tokens", {"name": "laptop"})["token"]
        self.remote = {"GPUYARD_SERVER": f"http://127.0.0.1:{PORT}", "GPUYARD_TOKEN": token}
        until(lambda: self.sh("qstat").returncode == 0)

    @property
    def standby(self):
        return next(each for each in self.servers if each is not self.leader)

    def start(self, yard, awaited):
        options = ["--kubeconfig", yard.kubeconfig, "--image", BUSYBOX, "--listen", "127.0.0.1:0"]
        with (yard.folder / "serve.log").open("w") as output:
            yard.server = yard.start(GPUYARD, "serve", *options, program=yard.lab.state / "in", stderr=output)
        until(lambda: awaited in yard.log() or yard.server.poll() is not None)
        assert yard.server.poll() is None, yard.log()

    def route_to(self, yard):
        self.leader = yard
        ports = until(lambda: re.findall(r"listening on \S+ port (\d+)", yard.log().rpartition("serving")[2]))
        self._choice.write_text(ports[-1])

    def fail_over(self, signal_number=signal.SIGKILL):
        """Returns the old leader, once the other one serves."""
        old, new = self.leader, self.standby
        terms = new.log().count("serving")
        old.server.send_signal(signal_number)
        until(lambda: new.log().count("serving") > terms or new.server.poll() is not None)
        assert new.server.poll() is None, new.log()
        self.route_to(new)
        return old

    def sh(self, script, **options):
        return self.user.sh(script, self.remote, **options)

    def out(self, script, **options):
        return self.user.out(script, variables=self.remote, **options)

    def background(self, script):
        variables = self.remote | {"BIN": str(GPUYARD.parent)}
        command = ["bash", "-c", f'PATH="$BIN:$PATH"; {script}']
        return self.user.start(
            *command, program=self.user.lab.state / "in", variables=variables, cwd=self.shared
        )

    def close(self):
        for each in self.servers:
            print(each.log())
            each.close()
