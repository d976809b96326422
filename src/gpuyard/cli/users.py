"""`gpuyard admit`, `gpuyard revoke` and `gpuyard users`."""

import re
from typing import Annotated

import typer

from gpuyard.cli.connect import connect
from gpuyard.cli.console import AsJson, print_json, print_table, say
from gpuyard.client.connection import Connection
from gpuyard.common.errors import GpuyardError
from gpuyard.common.json_types import Json
from gpuyard.common.text import counted


def _user_name(name: str) -> str:
    from gpuyard.spec.fields import USER_PATTERN

    if not re.fullmatch(USER_PATTERN, name):
        raise typer.BadParameter("give a user name, of letters, digits, dots, dashes and underscores")
    return name


UserName = Annotated[str, typer.Argument(metavar="NAME", callback=_user_name, help="The user's name.")]


def admit(
    name: UserName,
    uid: Annotated[
        int | None,
        typer.Option(
            min=0, metavar="N", help="The jobs' uid.", show_default="NAME's on the hosts, or a new one"
        ),
    ] = None,
    gid: Annotated[
        int | None, typer.Option(min=0, metavar="N", help="Their gid.", show_default="the uid")
    ] = None,
    groups: Annotated[
        list[str] | None, typer.Option("--group", metavar="NAME=GID", help="A further group. Repeatable.")
    ] = None,
    home: Annotated[str | None, typer.Option(metavar="DIR", help="The home folder on the hosts.")] = None,
    administrator: Annotated[
        bool | None, typer.Option("--admin/--no-admin", help="Let NAME manage all jobs, nodes and users.")
    ] = None,
    url: Annotated[
        str | None,
        typer.Option("--url", metavar="URL", help="Where NAME reaches the server.", show_default="as you do"),
    ] = None,
    as_json: AsJson = False,
) -> None:
    """Let a colleague use the queue. It prints the command for them to run, which works once.

    Example: gpuyard admit user2
    """
    from gpuyard.client.invitations import Invitation, fingerprint_of

    if uid is None and (gid is not None or groups or home):
        raise typer.BadParameter("--gid, --group and --home need it", param_hint="--uid")
    identity: Json = {"uid": uid, "gid": gid, "groups": dict(map(_group, groups or ())), "home": home}
    server = connect()
    if not (address := url or server.url) and not as_json:
        raise typer.BadParameter("give the address of the server's --listen", param_hint="--url")
    if uid is None and server.login and server.login["cluster"]:
        identity = _identity_on_the_cluster(server, name) or identity
    body = identity | {"administrator": administrator}
    admitted = server.request_once("POST", f"/v1/users/{name}/invitation", body)
    certificate = server.login["certificate"] if server.login else None
    link = None
    if address:
        address = address.rstrip("/") if "://" in address else f"https://{address}"
        link = Invitation(address, admitted["code"], certificate and fingerprint_of(certificate)).link
    if as_json:
        print_json(admitted | {"link": link})
        return
    say(f"{name}'s jobs run with the uid {admitted['uid']}. Send {name} this; it works once, within 3 days:")
    print(f"gpuyard login {link}")


def _group(text: str) -> tuple[str, int]:
    if not (found := re.fullmatch(r"([^=]+)=([0-9]{1,10})", text.strip())):
        raise typer.BadParameter("give a name and a number, such as vision=5000", param_hint="--group")
    return found[1], int(found[2])


def _identity_on_the_cluster(server: Connection, name: str) -> Json | None:
    from gpuyard.deploy.identities import look_up_for

    assert server.login
    try:
        identity = look_up_for(server.login["cluster"], name)
    except GpuyardError as error:
        raise GpuyardError(f"can't ask the hosts for {name}'s uid, so give --uid ({error})") from error
    # A uid that was chosen with --uid stays.
    users = server.request("GET", "/v1/users")["users"]
    is_other = identity and any(each["name"] == name and each["uid"] != identity["uid"] for each in users)
    return None if is_other else identity


def revoke(name: UserName) -> None:
    """End all of a user's logins at once.

    Example: gpuyard revoke user2
    """
    jobs = connect().request_once("DELETE", f"/v1/users/{name}/tokens")["jobs"]
    say(f"{name} is logged out everywhere, until you admit them again")
    if jobs:
        say(f"they still have {counted(jobs, 'job')}, which `qdel -u {name}` ends")


def users(as_json: AsJson = False) -> None:
    """List the users who have been admitted.

    Example: gpuyard users
    """
    listing = connect().request("GET", "/v1/users")
    if as_json:
        print_json(listing)
        return
    rows = (
        (
            each["name"],
            each["uid"],
            "administrator" if each["administrator"] else "user",
            each["logins"],
            "open" if each["invited"] else None,
        )
        for each in listing["users"]
    )
    print_table(("NAME", "UID", "ROLE", "LOGINS", "INVITATION"), rows)
