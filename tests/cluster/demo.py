"""Makes bare hosts with made-up GPUs, runs the real `gpuyard up` on them, and then two jobs."""

import argparse
import re
import shlex
import shutil
import signal
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from tests.cluster.bundles import TOOLS, write_test_bundle
from tests.cluster.room import PROGRAMS, MachineRoom, end_room, missing_for_room
from tests.tools.prepare import prepare
from tests.tools.system_packages import PACKAGES, install
from tests.tools.table import CONDA, TESTS

FOLDER = TESTS.parent / "build/demo-cluster"

QUEUE_SETTINGS = """
[queue.settings]
# The hosts share this machine's few cores.
kubernetes.cpus_per_slot = 0.25
# `-pe hosts N` runs a script on each of N hosts.
parallel_environments.hosts = { allocation = 1, every_host = true }
"""

_JOB = """#!/bin/sh
echo "$HOSTNAME sees" /dev/nvidia[0-9]*
nvidia-smi -L | sed "s/^/$HOSTNAME: /"
"""
_RUN = """#!/bin/bash
# usage: run COMMAND...     runs it as the demo cluster's administrator, whose home holds cluster.toml
[ "$(cut -d' ' -f22 /proc/{pid}/stat 2> /dev/null)" = {started} ] ||
  {{ echo 'The demo cluster has ended. `make demo-cluster KEEP=1` makes a new one.' >&2; exit 1; }}
unset GPUYARD_HOME GPUYARD_SNAPSHOT KUBECONFIG "${{!XDG_@}}" {{http,https,all}}_proxy {{HTTP,HTTPS,ALL}}_PROXY
exec {command} "$@"
"""


def _announce(text):
    print(f"\n# {text}", flush=True)


def _type(room, *command, folder="."):
    """Shows a command, runs it as the administrator, and returns what it printed."""
    print(f"$ {shlex.join(map(str, command))}", flush=True)
    pipes = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
    lines = []
    with subprocess.Popen(
        [*room.prefix, *command], cwd=room.folder / folder, env=room.variables, text=True, **pipes
    ) as process:
        for line in process.stdout:
            print(line, end="", flush=True)
            lines.append(line)
    if process.returncode:
        sys.exit(f"{room.report()}{command[0]} failed")
    return "".join(lines)


def _run_job(room, name, *options):
    """Returns the UUIDs of the GPUs that it saw on each host."""
    qsub = ["qsub", "-sync", "y", "-cwd", "-j", "y", "-o", f"{name}.log", *options, "devices.sh"]
    _type(room, *qsub, folder="jobs")
    output = _type(room, "cat", f"{name}.log", folder="jobs")
    seen = {}
    for host, uuid in re.findall(r"^(\S+): GPU .*UUID: (\S+)\)", output, re.MULTILINE):
        seen.setdefault(host, []).append(uuid)
    return seen


def demonstrate(room, bundle, count):
    """Returns what each of the two jobs saw."""
    _announce(
        f"Booting {count} hosts: Debian 13 with systemd and sshd, two made-up A100s each, and no driver"
    )
    room.add_hosts(count, has_driver=False)
    room.write_spec(hosts=[f"admin@gpu[01-{count:02}]"], kubernetes="", more=QUEUE_SETTINGS)
    started = time.monotonic()
    _type(room, "gpuyard", "up", "--yes", "--bundle", bundle)
    _announce(f"That took {time.monotonic() - started:.0f} s")
    _type(room, "gpuyard", "nodes")
    return run_jobs(room)


def run_jobs(room):
    # The hosts don't have this folder, so it travels with each job.
    (room.folder / "jobs").mkdir()
    (room.folder / "jobs/devices.sh").write_text(_JOB)
    _announce("A job with two GPUs")
    single = _run_job(room, "two-gpus", "-l", "gpu=2")
    _announce("A job over two hosts, with one GPU on each")
    return single, _run_job(room, "two-hosts", "-pe", "hosts", "2", "-l", "gpu=1")


def _write_run(room):
    """Beside it, an ssh and a kubectl that know the cluster."""
    (programs := FOLDER / "bin").mkdir()
    variables = room.variables | {"PATH": f"{programs}:{room.variables['PATH']}"}
    command = shlex.join([*room.prefix, "env", *(f"{name}={value}" for name, value in variables.items())])
    started = Path(f"/proc/{room.switch.pid}/stat").read_text().split()[21]
    wrapped = {
        "ssh": [shutil.which("ssh"), "-F", f"{room.folder}/ssh_config"],
        "kubectl": [f"{CONDA.folder}/bin/kubectl", f"--kubeconfig={room.kubeconfig}"],
    }
    scripts = {
        programs / name: f'#!/bin/sh\nexec {shlex.join(words)} "$@"\n' for name, words in wrapped.items()
    }
    scripts[FOLDER / "run"] = _RUN.format(pid=room.switch.pid, started=started, command=command)
    for path, text in scripts.items():
        path.write_text(text)
        path.chmod(0o755)


def _take_down():
    end_room(FOLDER / "state")
    if FOLDER.exists():
        shutil.rmtree(FOLDER)


def _prepare_this_machine():
    if obstacle := missing_for_room(programs=()):
        sys.exit(f"The demo cluster {obstacle}")
    install({name: PACKAGES[name] for name in (*PROGRAMS, "mmdebstrap")})
    with ThreadPoolExecutor() as pool:
        list(pool.map(prepare, TOOLS))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--keep", action="store_true", help="leave the cluster running")
    parser.add_argument("--down", action="store_true", help="only end a cluster that was left running")
    options = parser.parse_args()
    _take_down()
    if options.down:
        return
    for number in (signal.SIGTERM, signal.SIGHUP):
        signal.signal(number, signal.default_int_handler)
    _prepare_this_machine()
    is_kept = False
    try:
        _announce("Making a bundle, with Kubernetes from conda-forge and Debian in place of upstream's")
        bundle = write_test_bundle(FOLDER / "bundle")
        room = MachineRoom(FOLDER / "state/administrator", FOLDER / "state")
        _write_run(room)
        is_kept = options.keep
        single, spread = demonstrate(room, bundle, 3)
        if [[*map(len, each.values())] for each in (single, spread)] != [[2], [1, 1]]:
            sys.exit("The jobs did not get the GPUs that they asked for")
    finally:
        if is_kept:
            _announce("The cluster stays, until `make demo-cluster-down`. Try:")
            for command in ("qhost", "gpuyard run nvidia-smi", "ssh gpu01", "kubectl get pods -A"):
                print(f"build/demo-cluster/run {command}")
        else:
            _take_down()


if __name__ == "__main__":
    main()
