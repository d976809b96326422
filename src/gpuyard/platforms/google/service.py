"""Google's APIs, through its SDKs."""

import json
import re
from collections.abc import Callable
from functools import partial
from importlib import import_module
from typing import Any, TypeVar

from gpuyard.common.errors import GpuyardError
from gpuyard.common.json_types import Json
from gpuyard.platforms.errors import (
    AbsentError,
    BusyError,
    NoAnswerError,
    ServiceError,
    error_for_status,
    needing_extra,
)
from gpuyard.platforms.retries import REQUEST_TIMEOUT_S, RetryPolicy

T = TypeVar("T")

KEY_VARIABLE = "GOOGLE_APPLICATION_CREDENTIALS"
SIGN_IN = f"run `gcloud auth application-default login`, or set {KEY_VARIABLE}"
# Compute Engine throttles with a 403, and GKE answers 400 while another operation runs in the cluster.
_BUSY = re.compile(
    r"rate ?limit|incompatible operation|is currently \w+ing|Please wait and try again|is not ready",
    re.IGNORECASE,
)


def sdk(name: str) -> Any:
    with needing_extra("google"):
        return import_module(f"google.{name}")


def credentials() -> Any:
    scopes = [f"https://www.googleapis.com/auth/{each}" for each in ("cloud-platform", "userinfo.email")]
    try:
        return sdk("auth").default(scopes=scopes)[0]
    except (sdk("auth.exceptions").GoogleAuthError, OSError, ValueError, AttributeError):
        # Its own message can quote the file.
        raise GpuyardError(f"there are no Google credentials that can be read; {SIGN_IN}") from None


def as_json(message: Any) -> Json:
    """Convert one of the SDK's messages to the JSON that the REST API sends."""
    item: Json = json.loads(type(message).to_json(message, use_integers_for_enums=False))
    return item


def last_part(path: str) -> str:
    return path.rpartition("/")[2]


def resource_path(name: str, folder: str) -> str:
    """Complete a name from a spec, unless it is a path already."""
    return name if name.startswith(("projects/", "global/", "regions/", "https://")) else f"{folder}/{name}"


class Service:
    def __init__(self, retries: RetryPolicy) -> None:
        self.retries = retries
        self._api_errors, self._auth_errors = sdk("api_core.exceptions"), sdk("auth.exceptions")
        self._credentials = credentials()

    def client(self, kind: Any, endpoint: str | None) -> Any:
        options = {"api_endpoint": endpoint.rstrip("/")} if endpoint else None
        return kind(credentials=self._credentials, transport="rest", client_options=options)

    def call_once(self, method: Callable[..., T], request: object) -> T:
        try:
            return method(request=request, retry=None, timeout=REQUEST_TIMEOUT_S)
        except self._api_errors.GoogleAPICallError as error:
            message, status = re.sub(r"^[A-Z]+ \S+: ", "", error.message)[:500], error.code or 500
            text = f"Google answered {status:d}: {message}"
            raise (BusyError(text) if _BUSY.search(message) else error_for_status(status, text)) from error
        except (OSError, self._auth_errors.TransportError) as error:
            raise NoAnswerError(f"Google did not answer ({type(error).__name__})") from error
        except self._auth_errors.GoogleAuthError as error:
            raise ServiceError(f"Google did not accept the credentials; {SIGN_IN}") from error

    def call(self, method: Callable[..., T], request: object) -> T:
        """Send a request, with retries. They are safe, since Google lets no two things have one name."""
        return self.retries.call(partial(self.call_once, method, request))

    def find(self, method: Callable[..., Any], request: object) -> Json | None:
        try:
            return as_json(self.call(method, request))
        except AbsentError:
            return None
