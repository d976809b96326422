"""The login of whoever runs `up`. The kubeconfig vouches for both sides: the certificate, and the caller."""

import json
from collections.abc import Iterator

from gpuyard.client import invitations
from gpuyard.client.connection import Connection
from gpuyard.client.http import ServerGoneError
from gpuyard.client.login_changes import changing_logins, forget_login
from gpuyard.client.saved_logins import read_logins
from gpuyard.common.errors import GpuyardError
from gpuyard.common.json_types import Json
from gpuyard.common.retry import Retrier
from gpuyard.deploy.identities import Person, hosts_to_ask
from gpuyard.deploy.objects import Objects
from gpuyard.deploy.site import Site
from gpuyard.spec.schema import ClusterSpec

# A cloud's load balancer has its address some time before it passes traffic.
_REACH_S = 180
_ANSWER_S = 15


def _host_names(spec: ClusterSpec) -> list[str]:
    return [target.address or target.name for pool in spec.pools.values() for target in pool.targets()]


def logins_of(spec: ClusterSpec) -> Iterator[tuple[str, Json]]:
    """Two sites can have specs of one name, so hosts that both list must overlap too."""
    own = set(_host_names(spec))
    for url, login in read_logins()["logins"].items():
        cluster = login["cluster"]
        if (
            cluster
            and cluster["name"] == spec.name
            and (not (own and cluster["hosts"]) or own & set(cluster["hosts"]))
        ):
            yield url, login


def is_logged_in(url: str, name: str) -> bool:
    saved = read_logins()
    return saved["current"] == url and _works(url, saved["logins"][url], name)


def _works(url: str, login: Json, name: str) -> bool:
    try:
        server = Connection.from_login(url, login).request_once("GET", "/v1/server", limit_s=_ANSWER_S)
    except GpuyardError:
        return False
    return bool(server["user"] == name and server["manager"])


def log_in(
    spec: ClusterSpec, site: Site, objects: Objects, url: str, certificate: str | None, person: Person
) -> Connection:
    _await_server(Connection.from_login(url, {"token": "none", "certificate": certificate}))
    cluster = {
        "name": spec.name,
        "hosts": _host_names(spec),
        "kubeconfig": str(site.kubeconfig.absolute()),
        "ask": hosts_to_ask(site),
    }
    earlier, saved = [each for each, _ in logins_of(spec) if each != url], read_logins()
    login = saved["logins"].get(url)
    if not (login and _works(url, login, person.name)):
        admitted = json.loads(objects.run_in_server("admit", *_admit_arguments(person))[0])
        login = invitations.accept(url, admitted["code"], certificate, cluster)
    elif saved["current"] != url or login["cluster"] != cluster:
        with changing_logins() as saved:
            saved["current"], saved["logins"][url] = url, login | {"cluster": cluster}
    # The server's address has changed.
    for each in earlier:
        if certificate and saved["logins"][each]["certificate"] == certificate:
            forget_login(each)
    return Connection.from_login(url, login)


def _admit_arguments(person: Person) -> list[str]:
    identity = person.identity or {}
    options = [f"--{key}={identity[key]}" for key in ("uid", "gid", "home") if identity.get(key) is not None]
    groups = [f"--group={name}={gid}" for name, gid in identity.get("groups", {}).items()]
    return ["--admin", "--json", *options, *groups, "--", person.name]


def _await_server(server: Connection) -> None:
    for _ in Retrier(_REACH_S, longest_pause_s=1):
        try:
            server.request_once("GET", "/livez", limit_s=_ANSWER_S)
            return
        except ServerGoneError as error:
            failure = error.__cause__ or error
    raise GpuyardError(
        f"the queue runs, but this machine can't reach {server.url}: {failure}; open that port, or set "
        "`address` under [queue]"
    )
