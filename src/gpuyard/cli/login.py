"""`gpuyard login` and `gpuyard logout`."""

import os
import sys
from typing import Annotated

import typer

from gpuyard.cli.console import print_table, say
from gpuyard.client.connection import LOGIN_OVERRIDES, Connection
from gpuyard.client.login_changes import changing_logins, forget_login
from gpuyard.client.saved_logins import read_logins
from gpuyard.common.errors import GpuyardError, NotFoundError

_LONGEST_LINK = 4096


def login(
    url: Annotated[
        str | None,
        typer.Argument(
            metavar="[URL]",
            help="An invitation, or - to read one. The address of an earlier login switches to that.",
            show_default="list the logins",
        ),
    ] = None,
) -> None:
    """Send your commands to a cluster's server from now on.

    Example: gpuyard login https://gpu01:30750/join/CODE
    """
    from gpuyard.client import invitations  # A job's pod has no ssl, and lists this command too.

    saved = read_logins()
    if url is None:
        if not saved["logins"]:
            raise NotFoundError("you are not logged in; ask an administrator to run `gpuyard admit`")
        rows = [(each, entry["user"], each == saved["current"]) for each, entry in saved["logins"].items()]
        print_table(("SERVER", "USER", "IN USE"), ((*row, "yes" if used else None) for *row, used in rows))
        return
    if (server := url.strip().rstrip("/")) in saved["logins"]:
        with changing_logins() as saved:
            saved["current"], user = server, saved["logins"][server]["user"]
    else:
        invitation = invitations.parse_link(_read_link() if url == "-" else url)
        server, certificate = invitation.url, invitations.fetch_certificate(invitation)
        user = invitations.accept(server, invitation.code, certificate)["user"]
    say(f"you are {user} at {server}")
    for name in filter(os.environ.get, LOGIN_OVERRIDES):
        say(f"note: {name} is set, and commands use the login only without it")


def _read_link() -> str:
    if sys.stdin.isatty():
        return str(typer.prompt("Invitation", hide_input=True, err=True))
    return sys.stdin.buffer.read(_LONGEST_LINK).decode("utf-8-sig", errors="replace")


def logout() -> None:
    """Revoke your login's token, and use this machine's server again.

    Example: gpuyard logout
    """
    saved = read_logins()
    if not (url := saved["current"]):
        say("you are not logged in")
        return
    try:
        Connection.from_login(url, saved["logins"][url]).request_once("POST", "/v1/logout", limit_s=10)
    except GpuyardError as error:
        say(f"note: the server did not revoke the token, which `gpuyard revoke` can do later ({error})")
    forget_login(url)
    say(f"you are logged out of {url}")
