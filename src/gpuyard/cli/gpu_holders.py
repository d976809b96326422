"""Finds out which jobs and pods hold this machine's GPUs, for `gpuyard gpu status`."""

import os
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from gpuyard.client.connection import Connection
from gpuyard.client.http import query
from gpuyard.common.errors import GpuyardError
from gpuyard.common.json_types import Json
from gpuyard.hardware.inventory import Gpu
from gpuyard.health.commands import GpuHealth

_PATIENCE_S = 3
_KUBELET = Path("/var/lib/kubelet")


def find_holders(report: Sequence[GpuHealth]) -> dict[str, Json]:
    """Return `jobs` and `pods` by address. It starts no server, and `jobs` is null if none answers."""
    jobs, pods = _jobs(), _pods([each.gpu for each in report if each.gpu])
    return {
        gpu.address: {
            "jobs": None if jobs is None else [each for each in jobs if each["address"] == gpu.address],
            "pods": pods.get(gpu.address, []),
        }
        for gpu in report
    }


def describe_holders(holders: Json) -> str | None:
    jobs = [
        ".".join(str(each) for each in (job["job"], job["task"]) if each is not None)
        + f" {job['name']} ({job['owner']})"
        for job in holders["jobs"] or ()
    ]
    # The queue's pods have their jobs' ids in their names, and are shown where its server does not answer.
    pods = [pod for pod in holders["pods"] if not (jobs and "/gpuyard-" in pod)]
    return ", ".join(dict.fromkeys((*jobs, *(f"pod {pod}" for pod in pods)))) or None


def _jobs() -> list[Json] | None:
    path = f"/v1/gpu-holders{query(node=os.uname().nodename)}"
    with suppress(GpuyardError):
        answer = Connection.from_environment().request_once("GET", path, start=False, limit_s=_PATIENCE_S)
        return list(answer["holders"])
    return None


def _pods(gpus: Sequence[Gpu]) -> dict[str, list[str]]:
    if not os.path.exists(_KUBELET / "pod-resources/kubelet.sock"):
        return {}
    from gpuyard.agent.kubelet import Kubelet
    from gpuyard.agent.pod_parts import parts_held

    pods: dict[str, list[str]] = {}
    for sampled_as, held in parts_held(gpus, Kubelet(_KUBELET).holdings(), 1, {}).items():
        pods.setdefault(sampled_as.partition("/")[0], []).extend(held)
    return pods
