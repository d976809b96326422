"""Pulling images from registries, by the OCI distribution protocol."""

import base64
import hashlib
import json
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import TypeVar
from urllib.parse import unquote, urlencode, urlsplit
from urllib.request import parse_http_list, parse_keqv_list

from gpuyard.bundle.contents import GO_ARCHITECTURES
from gpuyard.bundle.download import SHA256, StatusError, download, read_document
from gpuyard.bundle.oci import INDEX_TYPE, LAYER_TYPE, MANIFEST_TYPE, Image, Layer
from gpuyard.common.errors import GpuyardError, RefusedError
from gpuyard.common.json_types import Json

_DOCKER_HUB = "docker.io"
_DOCKER_TYPES = "application/vnd.docker.distribution.manifest"
_ACCEPTED = ", ".join(
    (INDEX_TYPE, MANIFEST_TYPE, f"{_DOCKER_TYPES}.list.v2+json", f"{_DOCKER_TYPES}.v2+json")
)
_OCI_LAYER_TYPES = {"application/vnd.docker.image.rootfs.diff.tar.gzip": f"{LAYER_TYPE}+gzip"}
_REFERENCE = re.compile(
    r"((?P<registry>localhost|[A-Za-z0-9-]+(\.[A-Za-z0-9-]+)+|[A-Za-z0-9.-]+:[0-9]+)/)?"
    r"(?P<repository>[a-z0-9][a-z0-9._-]*(/[a-z0-9][a-z0-9._-]*)*)"
    rf"(:(?P<tag>\w[\w.-]{{0,127}}))?(@(?P<digest>sha256:{SHA256.pattern}))?",
    re.ASCII,
)

_Result = TypeVar("_Result")


@dataclass(frozen=True)
class Reference:
    registry: str
    repository: str
    version: str
    """A digest, or else a tag."""

    @classmethod
    def parse(cls, name: str) -> "Reference":
        if not (parts := _REFERENCE.fullmatch(name)):
            raise RefusedError(f"{name!r} is not the name of an image; write REGISTRY/REPOSITORY:TAG")
        registry, repository = parts["registry"] or _DOCKER_HUB, parts["repository"]
        if registry == _DOCKER_HUB and "/" not in repository:
            repository = f"library/{repository}"
        return cls(registry, repository, parts["digest"] or parts["tag"] or "latest")

    def __str__(self) -> str:
        """The name under which containerd looks for it."""
        return f"{self.registry}/{self.repository}{'@' if ':' in self.version else ':'}{self.version}"


def pull_image(name: str, architecture: str, mirrors: Mapping[str, str]) -> Image:
    """Download an image's layers into the cache. `mirrors` has a URL in place of some registries."""
    reference = Reference.parse(name)
    repository = _Repository(reference, mirrors)
    wanted = {"os": "linux", "architecture": GO_ARCHITECTURES[architecture]}
    no_variant = RefusedError(f"{name} is not published for {architecture}; choose another image")
    try:
        manifest = repository.manifest(reference.version)
        if "manifests" in manifest:
            variants = (each for each in manifest["manifests"] if _is_for(each.get("platform", {}), wanted))
            if not (variant := next(variants, None)):
                raise no_variant
            manifest = repository.manifest(variant["digest"])
        config = json.loads(repository.blob(manifest["config"]["digest"]).read_bytes())
        if not _is_for(config, wanted):
            raise no_variant
        layers = [
            Layer(
                repository.blob(each["digest"]),
                _OCI_LAYER_TYPES.get(each["mediaType"], each["mediaType"]),
                each["digest"],
                diff_id,
            )
            for each, diff_id in zip(manifest["layers"], config["rootfs"]["diff_ids"], strict=True)
        ]
        return Image(architecture, layers, config.get("config") or {})
    except (ValueError, LookupError, TypeError, AttributeError) as error:
        raise GpuyardError(f"the registry's answer for {name} is not an image; check its name") from error


def _is_for(platform: Json, wanted: Mapping[str, str]) -> bool:
    return all(platform.get(key) == value for key, value in wanted.items())


class _Repository:
    def __init__(self, reference: Reference, mirrors: Mapping[str, str]) -> None:
        self._reference = reference
        server = "registry-1.docker.io" if reference.registry == _DOCKER_HUB else reference.registry
        url = urlsplit(mirrors.get(reference.registry, f"https://{server}"))
        self._path = f"{url.path.strip('/')}/{reference.repository}".lstrip("/")
        self._url = f"{url.scheme}://{url.netloc.rpartition('@')[2]}/v2/{self._path}"
        login = f"{unquote(url.username or '')}:{unquote(url.password or '')}"
        self._login = (
            {"Authorization": f"Basic {base64.b64encode(login.encode()).decode()}"} if url.username else {}
        )
        self._headers = {"Accept": _ACCEPTED}

    def manifest(self, version: str) -> Json:
        data = self._authorized(partial(read_document, f"{self._url}/manifests/{version}"))
        if ":" in version and f"sha256:{hashlib.sha256(data).hexdigest()}" != version:
            raise GpuyardError(
                f"the manifest of {self._reference} does not have its digest, and is not used; "
                "check the proxy or mirror that it came through"
            )
        return dict(json.loads(data))

    def blob(self, digest: str) -> Path:
        if not SHA256.fullmatch(checksum := digest.removeprefix("sha256:")):
            raise ValueError(f"{digest} is no SHA-256")
        return self._authorized(partial(download, f"{self._url}/blobs/{digest}", checksum))

    def _authorized(self, request: Callable[[Mapping[str, str]], _Result]) -> _Result:
        """Make a request, and again after logging in if the registry asks for that. Tokens expire."""
        try:
            try:
                return request(self._headers)
            except StatusError as error:
                if error.status != 401:
                    raise
                self._headers |= self._answer(error.headers.get("WWW-Authenticate", ""))
                return request(self._headers)
        except StatusError as error:
            if error.status not in (401, 403):
                raise
            raise RefusedError(
                f"the registry does not let {self._reference} be pulled; check its name, or give a login "
                f'in [mirrors.registries], as "{self._reference.registry}" = "https://USER:PASSWORD@SERVER"'
            ) from error

    def _answer(self, challenge: str) -> dict[str, str]:
        scheme, _, parameters = challenge.partition(" ")
        if scheme.lower() != "bearer":
            return self._login
        given = parse_keqv_list(parse_http_list(parameters))
        service = {"service": given["service"]} if "service" in given else {}
        query = urlencode({**service, "scope": f"repository:{self._path}:pull"})
        answer = json.loads(read_document(f"{given['realm']}?{query}", self._login))
        return {"Authorization": f"Bearer {answer.get('token') or answer['access_token']}"}
