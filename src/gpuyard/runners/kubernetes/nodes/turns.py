"""Passes the turns to repair on to the agents, in one Lease that they all watch."""

import asyncio
import logging
from contextlib import suppress

from gpuyard.common.json_types import Json
from gpuyard.kube.api import NOT_FOUND, Api
from gpuyard.kube.client import KubeError
from gpuyard.kube.names import REPAIR_ANNOTATION, TURNS_LEASE, TURNS_NAMESPACE
from gpuyard.repair.board import RepairBoard
from gpuyard.repair.messages import Turns

log = logging.getLogger(__name__)

_PATH = f"/apis/coordination.k8s.io/v1/namespaces/{TURNS_NAMESPACE}/leases/{TURNS_LEASE}"
_RETRY_S = 2
# Someone may have deleted the Lease.
_COMPARE_S = 60


async def publish_turns(api: Api, board: RepairBoard, server: str) -> None:
    problem = None
    while True:
        board.has_new_turns.clear()
        pause_s: float | None = _COMPARE_S if board.turns != Turns() else None
        try:
            if board.turns:
                await _write(api, board.turns, server)
            problem = None
        except KubeError as error:
            # A server that never repairs needs no right to the Lease.
            if pause_s or error.may_pass:
                if pause_s and problem != str(error):
                    log.error("the nodes get no turns to repair: %s", error)
                problem, pause_s = str(error), _RETRY_S
        with suppress(TimeoutError):
            async with asyncio.timeout(pause_s):
                await board.has_new_turns.wait()


async def _write(api: Api, turns: Turns, server: str) -> None:
    stored: Json = {"metadata": {"name": TURNS_LEASE}}
    try:
        stored = await api.request("GET", _PATH)
    except KubeError as error:
        if error.status != NOT_FOUND:
            raise
    is_own = stored.get("spec", {}).get("holderIdentity") == server
    annotations = {REPAIR_ANNOTATION: turns.model_dump_json()}
    # With nothing to say, it leaves the Lease to any other server of the cluster.
    if stored["metadata"].get("annotations") != annotations and (is_own or turns != Turns()):
        lease = {
            "metadata": stored["metadata"] | {"annotations": annotations},
            "spec": {"holderIdentity": server},
        }
        await api.request("PUT", _PATH, {"apiVersion": "coordination.k8s.io/v1", "kind": "Lease", **lease})
