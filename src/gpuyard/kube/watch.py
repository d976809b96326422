"""Follows one kind of object through closed connections, outages and expired history."""

import asyncio
import logging
from collections.abc import Callable

from gpuyard.common.json_types import Json
from gpuyard.common.retry import pauses
from gpuyard.kube.api import EXPIRED, Api
from gpuyard.kube.client import KubeError

log = logging.getLogger(__name__)

Key = tuple[str, str]
"""A namespace, which may be empty, and a name."""
_TOO_NEW = 504


class Watch:
    def __init__(
        self, api: Api, path: str, on_change: Callable[[Key, Json | None], None], labels: str = ""
    ) -> None:
        """`on_change` gets None for an object that has gone. `labels` is a selector."""
        self._selector = {"labelSelector": labels} if labels else {}
        self._api, self._path, self._on_change = api, path, on_change
        self._known: set[Key] = set()
        self._version = ""
        self.refusal: str | None = None
        """Why the API server does not allow the watch."""

    def expect(self, key: Key) -> None:
        """Note a new object, so that its deletion is reported even if the watch never sees it."""
        self._known.add(key)

    async def load(self) -> None:
        missing = set(self._known)
        async for page in self._api.pages(self._path, **self._selector):
            missing -= {self._take(item, exists=True) for item in page["items"]}
            version = page["metadata"]["resourceVersion"]
        for key in missing:
            self._known.discard(key)
            self._on_change(key, None)
        self._version = version

    async def follow(self) -> None:
        waits, has_failed = pauses(), False
        while True:
            try:
                if not self._version:
                    await self.load()
                async for event in self._api.events(
                    self._path, {"resourceVersion": self._version, **self._selector}, self._opened
                ):
                    if event["type"] != "BOOKMARK":
                        self._take(event["object"], exists=event["type"] != "DELETED")
                    self._version = event["object"]["metadata"]["resourceVersion"]
                    waits, has_failed = pauses(), False
            except KubeError as error:
                if error.status in (EXPIRED, _TOO_NEW):
                    log.info("the watch of %s has expired, so it is read anew", self._path)
                    self._version = ""
                else:
                    if not has_failed:
                        log.warning("%s", error)
                    has_failed, self.refusal = True, None if error.may_pass else str(error)
            await asyncio.sleep(next(waits))

    def _opened(self) -> None:
        self.refusal = None

    def _take(self, item: Json, exists: bool) -> Key:
        key = item["metadata"].get("namespace", ""), item["metadata"]["name"]
        (self._known.add if exists else self._known.discard)(key)
        self._on_change(key, item if exists else None)
        return key
