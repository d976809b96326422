"""An asynchronous Kubernetes client. It leaves objects as JSON, because thousands pass each second."""

import asyncio
import json
import logging
from collections.abc import AsyncIterator, Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path

import httpx2
from lightkube import ApiError, ConfigError, KubeConfig
from lightkube.config.client_adapter import ConnectionParams
from lightkube.config.kubeconfig import SingleConfig
from lightkube.models.meta_v1 import Status

from gpuyard.common.json_types import Json
from gpuyard.common.retry import pauses
from gpuyard.kube.client import KubeError, explained, reading

log = logging.getLogger(__name__)


FORBIDDEN, NOT_FOUND, CONFLICT, EXPIRED, INVALID = 403, 404, 409, 410, 422
CORE, DRA = "/api/v1", "/apis/resource.k8s.io/v1"

_RIGHTS = "see the server's rights in the manual's page on cluster jobs"
_IN_FLIGHT = 16
_PAGE = 500
_TIMEOUT_S = 30
_WATCH_S = 120


@contextmanager
def failing_to(action: str) -> Iterator[None]:
    with explained(action, _RIGHTS, missing="check its name"):
        try:
            yield
        except (OSError, httpx2.TimeoutException) as error:
            raise httpx2.TransportError(str(error) or "it timed out") from error


def _refusal(status: int, text: bytes) -> ApiError:
    try:
        message = json.loads(text)["message"]
    except (ValueError, KeyError, TypeError):
        message = f"the API server answered {status}"
    return ApiError(status=Status(code=status, message=message))


def _credentials(config: SingleConfig) -> object:
    """All that tells whether the credentials have changed, with the certificates that are in files."""
    user, cluster = config.user, config.cluster
    names = (cluster.certificate_auth, *((user.client_cert, user.client_key) if user else ()))
    return user, cluster, [Path(config.abs_file(name)).read_bytes() for name in names if name]


class Api:
    def __init__(self, kubeconfig: Path | None) -> None:
        """Without a kubeconfig, it uses the service account of the pod in which it runs."""
        self._kubeconfig = kubeconfig
        with reading(kubeconfig):
            self._use(self._read_config(None))
        self.namespace: str = self._config.namespace
        self._turns = asyncio.Semaphore(_IN_FLIGHT)

    def _read_config(self, context: str | None) -> SingleConfig:
        path = self._kubeconfig
        if not (
            config := (KubeConfig.from_file(path) if path else KubeConfig.from_service_account()).get(context)
        ):
            raise ConfigError("it has no current context")
        return config

    def _use(self, config: SingleConfig) -> None:
        self._settings = ConnectionParams(timeout=httpx2.Timeout(_TIMEOUT_S)).httpx_params(config)
        self._client, self._config, self._credentials = self.new_client(), config, _credentials(config)

    async def reload_credentials(self) -> None:
        """Use new credentials, if there are any. A switch to another context or cluster is not followed."""
        old = self._client
        with suppress(KubeError), reading(self._kubeconfig):
            config = self._read_config(self._config.context_name)
            if (
                config.cluster.server == self._config.cluster.server
                and _credentials(config) != self._credentials
            ):
                self._use(config)
                log.info("the kubeconfig has new credentials, which are used from now on")
                await old.aclose()

    def new_client(self) -> httpx2.AsyncClient:
        """Make a client for one lasting connection. In the shared client, those would slow every request."""
        return httpx2.AsyncClient(**self._settings)

    async def close(self) -> None:
        await self._client.aclose()

    async def request(self, method: str, path: str, body: Json | None = None, **params: str | int) -> Json:
        async with self._turns:
            return await self.request_now(method, path, body, _TIMEOUT_S, params)

    async def request_now(
        self,
        method: str,
        path: str,
        body: Json | None,
        timeout_s: float,
        params: Mapping[str, str | int] = {},
    ) -> Json:
        """Make a request that does not wait for its turn behind others."""
        with failing_to(f"{method} {path}"):
            headers = {"Content-Type": "application/merge-patch+json"} if method == "PATCH" else {}
            response = await self._client.request(
                method, path, json=body, params=params, headers=headers, timeout=timeout_s
            )
            if response.is_error:
                raise _refusal(response.status_code, response.content)
            answer: Json = response.json()
        return answer

    async def create(self, path: str, body: Json) -> None:
        """Create an object. Names are unique, so one that exists already is from an earlier try."""
        try:
            await self.request("POST", path, body)
        except KubeError as error:
            if error.status != CONFLICT or "already exists" not in str(error):
                raise

    async def delete(self, path: str, **params: str | int) -> bool:
        """Delete an object, trying until that succeeds. Returns False if there was no such object."""
        for tries, pause_s in enumerate(pauses()):
            try:
                return bool(await self.request("DELETE", path, None, **params))
            except KubeError as error:
                if error.status == NOT_FOUND:
                    break
                if not tries and not error.may_pass:
                    log.error("%s", error)
            await asyncio.sleep(pause_s)
        return False

    async def pages(self, path: str, **params: str | int) -> AsyncIterator[Json]:
        more: dict[str, str] = {}
        while True:
            page = await self.request("GET", path, None, limit=_PAGE, **params, **more)
            yield page
            if not page["metadata"].get("continue"):
                return
            more = {"continue": page["metadata"]["continue"]}

    async def events(
        self, path: str, params: Mapping[str, str], on_open: Callable[[], None]
    ) -> AsyncIterator[Json]:
        """Yield the events of one watch, until the API server closes it."""
        params = {"watch": "true", "allowWatchBookmarks": "true", "timeoutSeconds": str(_WATCH_S), **params}
        timeout = httpx2.Timeout(_TIMEOUT_S, read=_WATCH_S + _TIMEOUT_S)
        with failing_to(f"watch {path}"):
            async with self._client.stream("GET", path, params=params, timeout=timeout) as response:
                if response.is_error:
                    raise _refusal(response.status_code, await response.aread())
                on_open()
                rest = b""
                async for chunk in response.aiter_bytes():
                    *lines, rest = (rest + chunk).split(b"\n")
                    for event in map(json.loads, lines):
                        if event["type"] == "ERROR":
                            raise _refusal(event["object"]["code"], json.dumps(event["object"]).encode())
                        yield event
