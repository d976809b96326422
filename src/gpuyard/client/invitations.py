"""The link that `gpuyard admit` prints, and trading it for a login.

A link is URL/join/CODE, followed by a dot and a fingerprint if the server's certificate is its own. The code
is sent only to a server that has that certificate.
"""

import base64
import hashlib
import re
import ssl
from typing import NamedTuple
from urllib.parse import urlsplit

from gpuyard.client.connection import Connection
from gpuyard.client.login_changes import changing_logins
from gpuyard.client.remote import CONNECT_TIMEOUT_S
from gpuyard.common.errors import GpuyardError, RefusedError
from gpuyard.common.json_types import Json
from gpuyard.common.pasted import lookalike_hint

_LINK = re.compile(r"(https?://[!-~]+)/join/([-\w]{32})(?:\.([-\w]{43}))?", re.ASCII)


class Invitation(NamedTuple):
    url: str
    code: str
    fingerprint: str | None

    @property
    def link(self) -> str:
        return f"{self.url}/join/{self.code}" + (f".{self.fingerprint}" if self.fingerprint else "")


def fingerprint_of(certificate: str) -> str:
    digest = hashlib.sha256(ssl.PEM_cert_to_DER_cert(certificate)).digest()
    return base64.urlsafe_b64encode(digest).decode().rstrip("=")


def parse_link(text: str) -> Invitation:
    """Mail breaks long lines and puts links in angle brackets, and people paste the whole command."""
    bare = "".join(text.split()).removeprefix("gpuyardlogin").strip("<>'\"`.")
    if not (found := _LINK.fullmatch(bare)):
        hint = lookalike_hint(text) or "copy all of it from what `gpuyard admit` printed"
        raise RefusedError(f"that is not a whole invitation; {hint}")
    return Invitation(found[1], found[2], found[3])


def fetch_certificate(invitation: Invitation) -> str | None:
    """Return the server's certificate, if the invitation pins one."""
    if not invitation.fingerprint:
        return None
    try:
        url = urlsplit(invitation.url)
        certificate = ssl.get_server_certificate(
            (url.hostname or "", url.port or 443), timeout=CONNECT_TIMEOUT_S
        )
    except (OSError, ValueError) as error:
        raise GpuyardError(
            f"can't reach {invitation.url}: {error}; check the network and the link"
        ) from error
    if fingerprint_of(certificate) != invitation.fingerprint:
        raise RefusedError(
            f"{invitation.url} has another certificate than the invitation names, so nothing was sent to it; "
            "ask for a new invitation"
        )
    return certificate


def accept(url: str, code: str, certificate: str | None, cluster: Json | None = None) -> Json:
    """Trade a code for a token, and make that the current login."""
    # A code works once, so a file that can't be used must be found out first.
    with changing_logins() as saved:
        server = Connection.from_login(url, {"token": code, "certificate": certificate})
        joined = server.request_once("POST", "/v1/join")
        cluster = cluster or saved["logins"].get(url, {}).get("cluster")
        login = {
            "token": joined["token"],
            "user": joined["user"],
            "certificate": certificate,
            "cluster": cluster,
        }
        saved["logins"][url], saved["current"] = login, url
    return login
