"""Whom a user's jobs run as. The hosts' accounts decide, because they own the files in the shared folders."""

import os
import re
import shlex
from contextlib import closing
from typing import NamedTuple

from gpuyard.common.errors import HostLostError
from gpuyard.common.host_names import Target
from gpuyard.common.json_types import Json
from gpuyard.common.peers import user_name
from gpuyard.deploy.site import Site
from gpuyard.remote.ssh import Login, SshTransport, open_transport
from gpuyard.remote.transport import Transport
from gpuyard.spec.fields import USER_PATTERN
from gpuyard.spec.schema import ClusterSpec

_ROOT = "root"
_WITHOUT_HOSTS = "admin"
_HOSTS_TO_TRY = 3
_LOOK_UP = """\
entry=$(getent passwd -- "$name") || exit 0
printf 'user %s\\n' "$entry"
for gid in $(id -G -- "$name"); do printf 'group %s\\n' "$(getent group "$gid" || echo "$gid:x:$gid")"; done
"""


class Person(NamedTuple):
    name: str
    identity: Json | None
    """The uid, gid, groups and home. Without them, the server chooses."""


def look_up(transport: Transport, name: str) -> Json | None:
    return parse_identity(transport.run(f"name={shlex.quote(name)}\n{_LOOK_UP}", 60), name)


def parse_identity(text: str, name: str) -> Json | None:
    user = re.search(r"^user ([^:\n]*):[^:\n]*:([0-9]+):([0-9]+):[^:\n]*:([^:\n]*):", text, re.MULTILINE)
    # getent takes a number for a uid.
    if not user or user[1].casefold() != name.casefold():
        return None
    groups = re.findall(r"^group ([^:\n]*):[^:\n]*:([0-9]+)", text, re.MULTILINE)
    return {
        "uid": int(user[2]),
        "gid": int(user[3]),
        # A directory's groups have names such as "domain users".
        "groups": {re.sub(r"^[-.+]|[^-\w.+]", "_", each, flags=re.ASCII): int(gid) for each, gid in groups},
        "home": user[4] if user[4].startswith("/") else None,
    }


def administrator_of(spec: ClusterSpec, site: Site) -> Person:
    """The first of the caller and the caller's SSH login that the hosts know. Root is the last resort."""
    own = os.environ.get("SUDO_USER") if not os.geteuid() else user_name(os.geteuid())
    own = own if own and own != _ROOT and re.fullmatch(USER_PATTERN, own) else None
    if not site.hosts:
        return Person(spec.queue.user or own or _WITHOUT_HOSTS, None)
    for host in site.hosts[:_HOSTS_TO_TRY]:
        try:
            if spec.queue.user:
                return Person(spec.queue.user, look_up(host.transport, spec.queue.user))
            login = re.findall(r"^login (\S+)$", host.transport.run('echo "login $SUDO_USER"'), re.MULTILINE)
            for name in filter(None, (own, *login, _ROOT)):
                if identity := look_up(host.transport, name):
                    return Person(name, identity)
        except HostLostError:
            continue
    raise HostLostError("no host answers, so your account there can't be looked up; check the hosts")


def hosts_to_ask(site: Site) -> list[Json]:
    """What a later `admit` needs to reach a host, without the spec."""
    transports = (host.transport for host in site.hosts[:_HOSTS_TO_TRY])
    return [
        {"target": vars(each.target), "ssh": vars(each.login) if isinstance(each, SshTransport) else {}}
        for each in transports
    ]


def look_up_for(cluster: Json, name: str) -> Json | None:
    """Ask the hosts of a login that `up` has made."""
    for number, host in enumerate(cluster["ask"], 1):
        try:
            with closing(open_transport(Target(**host["target"]), Login(**host["ssh"]))) as transport:
                return look_up(transport, name)
        except HostLostError:
            if number == len(cluster["ask"]):
                raise
    return None
