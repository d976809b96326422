"""Secrets and claims that several pods use. Each is created for its first pod and deleted after its last."""

import asyncio
import math
import os
import time
from dataclasses import dataclass, field

from gpuyard.common.json_types import Json
from gpuyard.kube.api import Api
from gpuyard.kube.client import KubeError
from gpuyard.kube.names import SERVER_LABEL

_KEY_LABEL = "gpuyard.io/key"
_TRUSTED_S = 2


@dataclass
class _Object:
    key: str
    body: Json | None
    """The manifest. An earlier server's object has none until a new pod takes it."""
    may_exist: bool = False
    seen_at: float = -math.inf
    users: set[str] = field(default_factory=set)
    creating: asyncio.Lock = field(default_factory=asyncio.Lock)


class SharedObjects:
    def __init__(self, api: Api, path: str, server: str) -> None:
        self._api, self._path, self._server = api, path, server
        self._objects: dict[str, _Object] = {}
        self._names: dict[str, str] = {}

    def take(self, key: str, body: Json, pod: str) -> str:
        """Return the name of the object for this key. Names are never reused, because deletion takes time."""
        if key not in self._names:
            self._names[key] = f"gpuyard-{os.urandom(8).hex()}"
            self._objects[self._names[key]] = _Object(key, body)
        shared = self._objects[self._names[key]]
        shared.body = shared.body or body
        shared.users.add(pod)
        return self._names[key]

    def adopt(self, name: str, pod: str) -> None:
        self._objects.setdefault(name, _Object("", None, may_exist=True)).users.add(pod)

    async def ensure(self, name: str) -> None:
        """Create the object, also if that was done before: someone may have deleted it since."""
        shared = self._objects[name]
        async with shared.creating:
            if shared.body and time.monotonic() - shared.seen_at > _TRUSTED_S:
                metadata = {"name": name, "labels": {SERVER_LABEL: self._server, _KEY_LABEL: shared.key}}
                may_have_existed, shared.may_exist = shared.may_exist, True
                try:
                    await self._api.create(self._path, {**shared.body, "metadata": metadata})
                except KubeError as error:
                    shared.may_exist = may_have_existed or error.may_pass
                    raise
                shared.seen_at = time.monotonic()

    async def release(self, name: str, pod: str) -> None:
        # A late event of the watch can bring back a pod that was removed, which is then removed again.
        if not (shared := self._objects.get(name)):
            return
        shared.users.discard(pod)
        if not shared.users:
            del self._objects[name]
            if self._names.get(shared.key) == name:
                del self._names[shared.key]
            if shared.may_exist:
                await self._api.delete(f"{self._path}/{name}")

    async def sweep(self) -> None:
        """Learn the keys of an earlier server's objects, and delete those that no pod uses."""
        async for page in self._api.pages(self._path, labelSelector=f"{SERVER_LABEL}={self._server}"):
            for metadata in (each["metadata"] for each in page["items"]):
                if not (shared := self._objects.get(name := metadata["name"])):
                    await self._api.delete(f"{self._path}/{name}")
                elif not shared.key:
                    shared.key = metadata["labels"].get(_KEY_LABEL, "")
                    self._names.setdefault(shared.key, name)
