"""The server's connection to its cluster: it is made, kept through outages, and says what is wrong."""

import asyncio
import logging
from collections.abc import Callable, Coroutine
from pathlib import Path

from gpuyard.common.retry import pauses
from gpuyard.kube.client import KubeError
from gpuyard.runners.kubernetes.lease import RENEW_S, Lease, Term
from gpuyard.runners.kubernetes.nodes.cache import ClusterCache

log = logging.getLogger(__name__)


class ClusterConnection:
    def __init__(self, cache: ClusterCache, home: Path, term: Term | None) -> None:
        self._cache = cache
        self._lease = Lease(cache.api, cache.namespace, cache.server, home, term)
        self._error: str | None = None

    @property
    def problem(self) -> str | None:
        why = self._error or self._cache.refusal
        return why and f"Kubernetes can't be used for now: {why}"

    async def open(self, may_wait: bool) -> None:
        """Take the lease and read the cluster. With `may_wait`, a failure is left for `wait_until_open`."""
        await (self._try(self._connect()) if may_wait else self._connect())

    async def wait_until_open(self) -> None:
        waits = pauses(longest_s=RENEW_S)
        while not self._cache.is_loaded:
            await asyncio.sleep(next(waits))
            await self._try(self._connect())

    async def keep(self, on_usable: Callable[[], None]) -> None:
        """Keep renewing the lease, which also tests the API server and the credentials."""
        while True:
            await asyncio.sleep(RENEW_S)
            await self._try(self._lease.renew())
            if not self.problem:
                on_usable()

    async def close(self) -> None:
        if not self._error:
            await self._lease.release()
        await self._cache.api.close()

    async def _connect(self) -> None:
        await self._lease.acquire()
        await self._cache.load()

    async def _try(self, step: Coroutine[None, None, None]) -> None:
        try:
            await step
        except KubeError as error:
            if str(error) != self._error:
                log.error("jobs wait: %s", error)
            self._error = str(error)
            await self._cache.api.reload_credentials()
        else:
            if self._error:
                log.info("Kubernetes can be used again")
            self._error = None
