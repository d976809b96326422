"""What `gpuyard up` and `down` do once a cluster exists."""

import os
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import NamedTuple

from gpuyard.client.connection import LOGIN_OVERRIDES, Connection
from gpuyard.client.login_changes import forget_login
from gpuyard.common.environment import user_state_folder
from gpuyard.common.errors import GpuyardError, HostError, RefusedError
from gpuyard.common.labels import POOL_LABEL
from gpuyard.common.text import counted
from gpuyard.deploy.administrator import log_in, logins_of
from gpuyard.deploy.backups import back_up
from gpuyard.deploy.objects import Objects, wait_for
from gpuyard.deploy.planning import Comparison, release_on
from gpuyard.deploy.settings import SPEC_LABEL
from gpuyard.deploy.site import Site
from gpuyard.deploy.values import VOLUME_FOLDER
from gpuyard.spec.chart import CHART
from gpuyard.spec.schema import ClusterSpec

Say = Callable[[str], None]

_SERVER_UID = 65532


class Installed(NamedTuple):
    url: str
    user: str
    lines: list[str]
    """What to tell the user at the end."""


def plan(spec: ClusterSpec, site: Site) -> list[str]:
    """One sentence for each change that `install` would make."""
    return Comparison(spec, site).changes()


def install(spec: ClusterSpec, site: Site, say: Say) -> Installed:
    found = Comparison(spec, site)
    if not (objects := found.objects):
        raise RefusedError(f"there is no kubeconfig {site.kubeconfig}; check the spec's [kubernetes]")
    needs_helm, person = bool(found.release_changes()), found.person
    for node, labels in found.missing_labels.items():
        objects.label(node, labels)
    if found.new_password:
        objects.save_database_password(found.new_password)
    if needs_helm and (values := found.values_for_move):
        say(f"moving the queue's database to {spec.queue.database}")
        release_on(site).install(CHART, values)
        wait_for(objects.server_obstacle, say)
    if needs_helm:
        say(f"{'updating' if found.installed else 'starting'} the agent and the queue's server")
        if found.replaces_volume:
            objects.delete_volume(with_server=True)
            wait_for(objects.volume_obstacle, say)
        if (host := found.volume_host) and host.node != found.volume_node:
            host.transport.run(f"install -d -m 2770 -o {_SERVER_UID} -g {_SERVER_UID} {VOLUME_FOLDER}")
        release_on(site).install(CHART, found.values)
        objects.hasten_binding()
    wait_for(lambda: objects.server_obstacle() or objects.agent_obstacle(), say)
    if found.values["server"]["serviceType"] == "LoadBalancer":
        wait_for(objects.balancer_obstacle, say)
    if not (url := found.url()):
        raise RefusedError("the queue's server has no address of its own; set `address` under [queue]")
    # A site's own certificate is renewed, so it is not pinned.
    certificate = None if found.values["server"].get("tlsSecret") else objects.certificate()
    nodes = log_in(spec, site, objects, url, certificate, person).request("GET", "/v1/nodes")["nodes"]
    size = f"{counted(sum(len(each['gpus']) for each in nodes), 'GPU')} on {counted(len(nodes), 'node')}"
    lines = [
        *(f"Note: {note}." for note in _notes(found, objects)),
        f"The queue at {url} has {size}. Your jobs run as {person.name}.",
        "Next: `qsub`, `gpuyard run` or `gpuyard dashboard`. `gpuyard slurm-commands DIR` adds sbatch, and "
        "`gpuyard admit NAME` lets a colleague in.",
    ]
    return Installed(url, person.name, lines)


def _notes(found: Comparison, objects: Objects) -> Iterator[str]:
    queue, site = found.spec.queue, found.site
    if objects.has_old_agents():
        yield "some agents are updated only once the nodes that are down are back"
    yield from found.sharing.notes
    if queue.database and site.hosts and not (queue.address or site.address):
        yield "users reach the queue through one host; set `address` under [queue] to outlive it"
    for name in filter(os.environ.get, LOGIN_OVERRIDES):
        yield f"unset {name}, or commands ignore this login"
    if not os.geteuid() and os.environ.get("SUDO_USER", "root") != "root":
        command = f"sudo gpuyard admit {found.person.name} | gpuyard login -"
        yield f"the login is root's; to use the queue without sudo, run `{command}`"


def plan_removal(spec: ClusterSpec, site: Site) -> list[str]:
    if not _is_installed(Comparison(spec, site)):
        return []
    return [
        "Remove the agent and the queue, with its running jobs and the output that it keeps. "
        f"Its database is first copied to {_backup_folder()}"
    ]


def _is_installed(found: Comparison) -> bool:
    # Once the release is gone, an annotation says whether `up` made the volume.
    return bool(found.objects and (found.installed or found.objects.has_volume_of(found.spec.name)))


def remove(spec: ClusterSpec, site: Site, say: Say) -> None:
    found = Comparison(spec, site)
    if (objects := found.objects) and _is_installed(found):
        is_copied = _back_up(spec, objects, say)
        host = next((each for each in site.hosts if each.node == found.volume_node), None)
        say("removing the agent and the queue")
        for node, labels in objects.node_labels().items():
            if SPEC_LABEL in labels:
                objects.label(node, dict.fromkeys((SPEC_LABEL, POOL_LABEL)))
        objects.delete_jobs()
        release_on(site).uninstall()
        objects.delete_volume()
        objects.delete_database_password()
        wait_for(objects.removal_obstacle, say)
        if host:
            kept = f"{VOLUME_FOLDER}.{time.strftime('%Y%m%d-%H%M%S')}"
            try:
                host.transport.run(f"rm -rf {VOLUME_FOLDER}" if is_copied else f"mv {VOLUME_FOLDER} {kept}")
            except HostError as error:
                say(f"note: {VOLUME_FOLDER} stays on {host.node}: {error}")
            else:
                if not is_copied:
                    say(f"the queue's database is kept in {kept} on {host.node}")
    forget(spec)


def _backup_folder() -> Path:
    return Path(user_state_folder(), "backups")


def _back_up(spec: ClusterSpec, objects: Objects, say: Say) -> bool:
    if not objects.server_pod():
        say("note: the queue's server is not running, so its database can't be copied")
        return False
    _backup_folder().mkdir(mode=0o700, parents=True, exist_ok=True)
    path = _backup_folder() / f"{spec.name}-{time.strftime('%Y%m%d-%H%M%S')}.db"
    try:
        back_up(objects, path)
    except GpuyardError as error:
        raise GpuyardError(
            f"nothing was removed, as the queue's database can't be copied: {error}"
        ) from error
    say(f"the queue's database is copied to {path}")
    return True


def forget(spec: ClusterSpec) -> None:
    for url, _ in list(logins_of(spec)):
        forget_login(url)


def server_node(site: Site) -> str | None:
    return Objects(site.kubeconfig).volume_node() if site.kubeconfig.exists() else None


def connection(spec: ClusterSpec) -> Connection | None:
    """Connect to this spec's queue, whichever server the caller's other commands use."""
    return next((Connection.from_login(*each) for each in logins_of(spec)), None)
