"""Downloading files, each checked against its SHA-256."""

import hashlib
import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from functools import cache, partial
from pathlib import Path

import httpx2

from gpuyard.bundle.cache import cached
from gpuyard.common.errors import GpuyardError
from gpuyard.common.parallel import check_interrupt
from gpuyard.common.text import redacted

SHA256 = re.compile(r"[0-9a-f]{64}")

_ATTEMPTS = 3
_TIMEOUT_S = 60
_MAX_DOCUMENT_BYTES = 4 << 20
_REMEDY = "check this machine's network and HTTPS_PROXY, name a copy under [mirrors], or use --bundle"


class StatusError(GpuyardError):
    """A server answered, but not with the file."""

    def __init__(self, url: str, response: httpx2.Response) -> None:
        self.status, self.headers = response.status_code, response.headers
        remedy = "check the name or version" if self.status == 404 else _REMEDY
        super().__init__(f"{redacted(url)} answers {self.status} {response.reason_phrase}; {remedy}")


class _BrokenTransferError(GpuyardError):
    pass


@cache
def _client() -> httpx2.Client:
    try:
        return httpx2.Client(follow_redirects=True, timeout=_TIMEOUT_S)
    except (ImportError, ValueError, httpx2.InvalidURL) as error:
        raise GpuyardError(
            "the proxy in HTTPS_PROXY, HTTP_PROXY or ALL_PROXY can't be used; give an http:// URL"
        ) from error


@contextmanager
def _response(url: str, headers: Mapping[str, str] | None) -> Iterator[httpx2.Response]:
    try:
        # A redirect to another server does not get the Authorization header.
        with _client().stream("GET", url, headers=headers) as answer:
            if not answer.is_success:
                raise StatusError(url, answer)
            yield answer
    except (httpx2.HTTPError, httpx2.InvalidURL) as error:
        cause = redacted(str(error)) or "it timed out"
        is_broken = isinstance(error, httpx2.ReadError | httpx2.ReadTimeout | httpx2.RemoteProtocolError)
        kind = _BrokenTransferError if is_broken else GpuyardError
        raise kind(f"can't download {redacted(url)}: {cause}; {_REMEDY}") from error


def read_document(url: str, headers: Mapping[str, str] | None = None) -> bytes:
    data = b""
    with _response(url, headers) as response:
        for chunk in response.iter_bytes():
            if len(data := data + chunk) > _MAX_DOCUMENT_BYTES:
                raise GpuyardError(f"{redacted(url)} is not the small file that was expected; {_REMEDY}")
    return data


def published_checksum(url: str) -> str:
    """Read a file that starts with a checksum, as the output of sha256sum does."""
    if not (found := SHA256.match(read_document(url).decode(errors="replace"))):
        raise GpuyardError(f"{redacted(url)} holds no checksum; {_REMEDY}")
    return found[0]


def download(url: str, sha256: str, headers: Mapping[str, str] | None = None) -> Path:
    """Return the file with this checksum from the cache, after downloading it if need be."""
    return cached(f"downloads/{sha256}", partial(_download_patiently, url, sha256, headers))


def _download_patiently(url: str, sha256: str, headers: Mapping[str, str] | None, path: Path) -> None:
    for attempts_left in reversed(range(_ATTEMPTS)):
        try:
            return _download(url, sha256, headers, path)
        except _BrokenTransferError:
            if not attempts_left:
                raise
    return None


def _download(url: str, sha256: str, headers: Mapping[str, str] | None, path: Path) -> None:
    digest = hashlib.sha256()
    with _response(url, headers) as response, path.open("wb") as file:
        for chunk in response.iter_bytes():
            check_interrupt()
            digest.update(chunk)
            file.write(chunk)
    if digest.hexdigest() != sha256:
        raise GpuyardError(
            f"{redacted(url)} has the SHA-256 {digest.hexdigest()}, not {sha256}, and is not used; "
            "check the proxy or mirror that it came through"
        )
