"""The system service in namespaces of its own, on node001, with the users alice, bob and carol."""

import json
import os
import secrets
import signal
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

from tests.cluster.cgroups import end_cgroups, make_cgroups
from tests.support.requirements import require_program, require_root
from tests.support.waiting import until
from tests.support.yard import GPUYARD

# What the namespaces see of the test's folder.
INSIDE = Path("/run/site")
PATH = f"{GPUYARD.parent}:/usr/local/bin:/usr/bin:/bin:/usr/sbin"
_JOIN_CGROUPS = 'while read -r cgroup; do echo $$ > "$cgroup/cgroup.procs"; done < "$0/cgroups"; exec "$@"'


class SharedMachine:
    """alice is in the group vision, carol in ops, and all three in lab. `folder/box` is its hardware."""

    def __init__(self, folder, config, enter_network=("unshare", "-n"), options="", has_cgroups=False):
        require_root()
        require_program("curl", "ip")
        self.folder, self.log = folder, folder / "serve.log"
        self._options = options
        folder.chmod(0o755)
        self._join = ["sh", "-ec", _JOIN_CGROUPS, folder] if has_cgroups else []
        if has_cgroups:
            make_cgroups(folder, f"gpuyard-test-{secrets.token_hex(4)}")
        script = Path(__file__).with_suffix(".sh")
        self.configure(config)
        keep = dict.fromkeys((Path(__file__).parents[2] / "src", Path(sys.base_prefix), Path(sys.prefix)))
        self._keeper = subprocess.Popen(
            [*self._join, *enter_network, "unshare", "-muC", "bash", script, folder, *keep],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            umask=0o022,
        )
        assert self._keeper.stdout.readline() == b"ready\n"
        self.serve()

    def configure(self, config):
        # The machine's own cgroups are not the test's to change.
        (self.folder / "config.toml").write_text(config if self._join else f"cgroups = false\n{config}")

    def command(self, user, script):
        home = "/" if user == "root" else f"/home/{user}"
        variables = {
            "PATH": PATH,
            "HOME": home,
            "USER": user,
            "LOGNAME": user,
            "SHELL": "/bin/bash",
            "LANG": "C.UTF-8",
        }
        return [
            *self._join,
            *("nsenter", "-t", str(self._keeper.pid), "-m", "-u", "-n", "-C"),
            *("setpriv", "--reuid", user, "--regid", "root" if user == "root" else "lab", "--init-groups"),
            *(
                "env",
                "-i",
                "-C",
                "/" if user == "root" else f"{home}/jobs",
                *map("=".join, variables.items()),
            ),
            *("bash", "-c", script),
        ]

    def sh(self, user, script):
        options = {"stdin": subprocess.DEVNULL, "capture_output": True, "text": True, "timeout": 120}
        return subprocess.run(self.command(user, script), **options)

    def out(self, user, script):
        result = self.sh(user, script)
        assert result.returncode == 0, result.stdout + result.stderr
        return result.stdout

    def api(self, user, path, body=None):
        data = f"-H 'Content-Type: application/json' -d '{json.dumps(body)}'" if body is not None else ""
        return json.loads(
            self.out(user, f"curl -s --unix-socket /run/gpuyard/server.sock 'http://x/v1{path}' {data}")
        )

    def jobs_folder(self, user):
        return self.folder / "home" / user / "jobs"

    def serve(self):
        options = f"--system --listen 127.0.0.1:8750 {self._options}"
        script = f"GPUYARD_SNAPSHOT={INSIDE}/box exec gpuyard serve {options}"
        with self.log.open("w") as log:
            self.server = subprocess.Popen(self.command("root", script), stderr=log, stdin=subprocess.DEVNULL)
        until(lambda: "serving" in self.log.read_text() or self.server.poll() is not None)
        assert self.server.poll() is None, self.log.read_text()

    def close(self):
        """Ends every process in the namespaces that were made here."""
        ours = os.readlink(f"/proc/{self._keeper.pid}/ns/uts")
        assert ours != os.readlink("/proc/self/ns/uts")
        for pid in filter(str.isdigit, os.listdir("/proc")):
            with suppress(OSError):
                if os.readlink(f"/proc/{pid}/ns/uts") == ours:
                    os.kill(int(pid), signal.SIGKILL)
        self.server.wait()
        self._keeper.communicate()
        end_cgroups(self.folder)
