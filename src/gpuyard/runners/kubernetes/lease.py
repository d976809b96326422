"""The Lease that keeps two servers, started from copies of one home, from working on the same pods."""

import asyncio
import hashlib
import logging
import os
import time
from contextlib import suppress
from datetime import UTC, datetime
from pathlib import Path
from typing import NamedTuple

from gpuyard.common.errors import RefusedError
from gpuyard.common.json_types import Json
from gpuyard.kube.api import CONFLICT, FORBIDDEN, NOT_FOUND, Api
from gpuyard.kube.client import KubeError

log = logging.getLogger(__name__)

RENEW_S = 2
_DURATION_S = 10
_TIMEOUT_S = 5
_POLL_S = 0.25


class Term(NamedTuple):
    """The turn of a server that holds PostgreSQL's lock."""

    number: int
    """Greater than that of every earlier server."""
    database: str
    """The same for all servers that take turns on one database."""


class Lease:
    def __init__(self, api: Api, namespace: str, server: str, home: Path, term: Term | None = None) -> None:
        self._api, self._namespace, self._name = api, namespace, f"gpuyard-{server}"
        self._path = f"/apis/coordination.k8s.io/v1/namespaces/{namespace}/leases"
        self._home_key = term.database if term else _key_of(home)
        self._holder = f"{os.uname().nodename}_{os.getpid()}_{self._home_key}"
        self._stored: Json | None = None

    async def acquire(self) -> None:
        """Take the lease, unless its holder is seen to renew it. No clocks of two machines are compared."""
        if await self._write(None):
            return
        first_version, deadline = None, time.monotonic() + _DURATION_S
        while True:
            stored = await self._read()
            # This server has the lock of its home or database, so an earlier holder of that has lost it.
            if stored and (holder := _holder_of(stored)) and not holder.endswith(self._home_key):
                if not first_version:
                    log.info("checking whether the server on %s still runs", holder.partition("_")[0])
                    first_version = stored["metadata"]["resourceVersion"]
                if first_version != stored["metadata"]["resourceVersion"]:
                    raise self._taken_by(holder)
                if time.monotonic() < deadline:
                    await asyncio.sleep(_POLL_S)
                    continue
            if await self._write(stored):
                return

    async def renew(self) -> None:
        stored = self._stored
        try:
            while not await self._write(stored):
                stored = await self._read_own()
        except KubeError as error:
            if not (error.status and error.may_pass):
                raise
            # One failed write need not stop the queue, as long as no other server is seen to have the lease.
            await self._read_own()

    async def _read_own(self) -> Json | None:
        if (stored := await self._read()) and (holder := _holder_of(stored)) not in ("", self._holder):
            self._stored = None
            raise self._taken_by(holder)
        return stored

    async def release(self) -> None:
        """Delete the lease if it is still this server's, so that the next server need not wait."""
        with suppress(KubeError):
            if self._stored and (stored := await self._read()) and _holder_of(stored) == self._holder:
                unchanged = {"resourceVersion": stored["metadata"]["resourceVersion"]}
                await self._request("DELETE", {"preconditions": unchanged})

    async def _read(self) -> Json | None:
        try:
            return await self._request("GET")
        except KubeError as error:
            if error.status != NOT_FOUND:
                raise
        return None

    async def _write(self, stored: Json | None) -> bool:
        """Returns False if the lease has changed since it was read."""
        now = datetime.now(UTC).strftime("%Y-%m-%dT%H:%M:%S.%fZ")
        spec = {"holderIdentity": self._holder, "leaseDurationSeconds": _DURATION_S, "renewTime": now}
        body = {"metadata": stored["metadata"] if stored else {"name": self._name}, "spec": spec}
        try:
            self._stored = await self._request("PUT" if stored else "POST", body)
        except KubeError as error:
            if error.status == CONFLICT or (stored and error.status == NOT_FOUND):
                return False
            raise
        return True

    async def _request(self, method: str, body: Json | None = None) -> Json:
        path = self._path if method == "POST" else f"{self._path}/{self._name}"
        try:
            return await self._api.request_now(method, path, body, _TIMEOUT_S)
        except KubeError as error:
            if error.status == FORBIDDEN and "cannot" in str(error):
                raise KubeError(
                    f"the server needs get, create, update and delete on leases in the namespace "
                    f"{self._namespace}; check its Role and RoleBinding, or upgrade the Helm chart"
                ) from error.__cause__
            raise

    def _taken_by(self, holder: str) -> RefusedError:
        return RefusedError(
            f"a server on {holder.partition('_')[0]} runs from a copy of this home, and has the jobs in the "
            f"namespace {self._namespace}; stop that one first, or give this one an empty home"
        )


def _holder_of(stored: Json) -> str:
    return stored.get("spec", {}).get("holderIdentity") or ""


def _key_of(home: Path) -> str:
    """Identify the folder itself on this boot. A copy has another key, even under the same path."""
    status, boot = home.stat(), Path("/proc/sys/kernel/random/boot_id").read_text()
    return hashlib.sha256(f"{boot} {status.st_dev} {status.st_ino}".encode()).hexdigest()[:16]
