"""Running `tkgi`, `helm` and `kubectl`, and reading what they print."""

import json
import os
import re
import subprocess
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from shutil import which
from tempfile import TemporaryDirectory
from typing import Any

from gpuyard.common.errors import GpuyardError
from gpuyard.common.json_types import Json
from gpuyard.common.labels import POOL_LABEL
from gpuyard.platforms.errors import NoAnswerError, ServiceError
from gpuyard.platforms.interface import Node, PlanRequest

_TIMEOUT_S = 300
_SOURCES = {
    "tkgi": "get it from Broadcom's support portal, and run `tkgi login`",
    "helm": "install Helm 3 or later",
    "kubectl": "install it",
}
# Go's own words for a connection that failed, and those of a gateway in between.
_NO_ANSWER = re.compile(
    r"timeout|timed out|deadline exceeded|connection (refused|reset)|\bEOF\b|Bad Gateway|Service Unavailable"
    r"|Too Many Requests",
    re.IGNORECASE,
)


def require(program: str) -> str:
    if not (path := which(program)):
        raise GpuyardError(f"{program} is not on PATH; {_SOURCES[program]}")
    return os.path.abspath(path)


def run(
    command: Sequence[str],
    files: Mapping[str, str] | None = None,
    kubeconfig: Path | None = None,
    timeout_s: float = _TIMEOUT_S,
) -> str:
    """Run a command in a private folder that holds `files`, and return its output."""
    name = " ".join(command[:2])
    with TemporaryDirectory(prefix="gpuyard-") as folder:
        for file, text in (files or {}).items():
            Path(folder, file).write_text(text, encoding="utf-8")
        try:
            done = subprocess.run(
                [require(command[0]), *command[1:]],
                cwd=folder,
                env={**os.environ, "KUBECONFIG": str(kubeconfig)} if kubeconfig else None,
                stdin=subprocess.DEVNULL,
                capture_output=True,
                encoding="utf-8",
                errors="replace",
                timeout=timeout_s,
            )
        except subprocess.TimeoutExpired as error:
            raise NoAnswerError(f"`{name}` did not end within {timeout_s:.0f} s") from error
    if done.returncode:
        # Warnings come before the error.
        text = (done.stderr.strip() or done.stdout).split("\nError: ", 1)[-1].removeprefix("Error: ")
        said = " ".join(text.split())[:600] or f"status {done.returncode}"
        raise (NoAnswerError if _NO_ANSWER.search(said) else ServiceError)(f"`{name}` failed: {said}")
    return done.stdout


def run_json(command: Sequence[str], kubeconfig: Path | None = None) -> Any:
    try:
        return json.loads(run(command, kubeconfig=kubeconfig))
    except ValueError as error:
        raise ServiceError(
            f"`{' '.join(command[:2])}` printed no JSON; run it yourself to see why"
        ) from error


@dataclass(frozen=True)
class Cluster:
    version: str
    plan: str
    hostname: str
    action: str
    state: str
    description: str
    workers: int
    profile: str
    addresses: str
    uuid: str
    network_profile: str
    tags: dict[str, str]


def read_cluster(name: str) -> Cluster | None:
    """Read a cluster from tkgi's text output, which unlike its JSON is documented and has the profile."""
    if all(each["name"] != name for each in run_json(["tkgi", "clusters", "--json"]) or ()):
        return None
    fields = dict(re.findall(r"^([\w() ]+):[ \t]*(.*?)\s*?$", run(["tkgi", "cluster", name]), re.MULTILINE))
    try:
        return Cluster(
            fields.get("TKGI Version", ""),
            fields["Plan Name"],
            fields["Kubernetes Master Host"],
            fields["Last Action"],
            fields["Last Action State"],
            fields["Last Action Description"],
            int(fields["Worker Nodes"]),
            fields["Compute Profile Name"],
            fields.get("Kubernetes Master IP(s)", ""),
            fields.get("UUID", ""),
            fields.get("Network Profile Name", ""),
            dict(re.findall(r"([^\s:,][^:,]*):?([^,]*)", fields.get("Tags", ""))),
        )
    except (KeyError, ValueError) as error:
        raise ServiceError(
            f"`tkgi cluster {name}` printed a form that gpuyard does not know ({error})"
        ) from error


def profile_names() -> list[str]:
    """Return the first word of each line of the list, among which are the compute profiles' names."""
    return [word for line in run(["tkgi", "compute-profiles"]).splitlines() for word in line.split()[:1]]


def profile_sizes(name: str) -> dict[str, int | None]:
    """Return the size of each pool of a compute profile, or None where the plan decides it."""
    sizes = {}
    for block in run(["tkgi", "compute-profile", name]).split("Node Pool:")[1:]:
        fields = dict(reversed(re.findall(r"^\s*(Name|Instances):[ \t]*(\S*)", block, re.MULTILINE)))
        sizes[fields.get("Name", "")] = (
            int(count) if (count := fields.get("Instances", "")).isdecimal() else None
        )
    if not sizes or "" in sizes:
        raise ServiceError(
            f"`tkgi compute-profile {name}` shows no node pools, so gpuyard can't compare them"
        )
    return sizes


@contextmanager
def cluster_kubeconfig(request: PlanRequest) -> Iterator[Path]:
    """Yield the user's kubeconfig, or else a temporary one with TKGI's credentials."""
    if request.kubeconfig:
        yield request.kubeconfig.absolute()
        return
    with TemporaryDirectory(prefix="gpuyard-") as folder:
        path = Path(folder, "kubeconfig")
        request.retries.call(lambda: run(["tkgi", "get-credentials", request.spec.name], kubeconfig=path))
        yield path


def read_nodes(request: PlanRequest) -> list[Json]:
    with cluster_kubeconfig(request) as path:
        command = ["kubectl", "get", "nodes", "--output", "json", "--context", request.spec.name]
        return list(request.retries.call(lambda: run_json(command, path))["items"])


def workers_of(request: PlanRequest, pools: Collection[str]) -> list[Node]:
    """List the workers of these pools. A worker without a pool's label could be in any."""
    if not request.sees_jobs():
        return []
    found = (
        (each["metadata"]["name"], each["metadata"].get("labels", {}).get(POOL_LABEL))
        for each in read_nodes(request)
    )
    return [Node(name) for name, pool in found if pool is None or pool in pools]
