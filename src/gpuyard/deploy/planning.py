"""Comparing the installed queue with the spec."""

import os
import posixpath
import tomllib
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property

from gpuyard.common.errors import RefusedError
from gpuyard.common.json_types import Json
from gpuyard.common.labels import POOL_LABEL
from gpuyard.common.text import listed, nearest
from gpuyard.deploy.administrator import is_logged_in
from gpuyard.deploy.helm import Release, Revision
from gpuyard.deploy.identities import Person, administrator_of
from gpuyard.deploy.objects import NAMESPACE, RELEASE, Objects
from gpuyard.deploy.settings import SPEC_LABEL
from gpuyard.deploy.shared_folders import SharedFolder, Sharing, find_sharing
from gpuyard.deploy.site import Host, Site
from gpuyard.deploy.values import SERVICE_PORT, VOLUME_FOLDER, chart_values, host_address
from gpuyard.kube.names import label_value
from gpuyard.platforms.tkgi.values import value_differences
from gpuyard.spec.schema import ClusterSpec


def release_on(site: Site) -> Release:
    return Release(site.helm, site.kubeconfig, RELEASE, NAMESPACE)


@dataclass
class Comparison:
    """Each fact is read when it is first needed. Without a kubeconfig there is no cluster yet."""

    spec: ClusterSpec
    site: Site

    @cached_property
    def objects(self) -> Objects | None:
        return Objects(self.site.kubeconfig) if self.site.kubeconfig.exists() else None

    @cached_property
    def installed(self) -> Revision | None:
        if not (self.objects and (latest := release_on(self.site).latest())):
            return None
        if "up" not in latest.values:
            raise RefusedError(
                f"the cluster has a Helm release {RELEASE} that `up` did not make; put its settings under "
                f"[queue], and `helm uninstall {RELEASE} --namespace {NAMESPACE}`, which keeps its jobs"
            )
        if (name := latest.values["up"]["spec"]) != self.spec.name:
            raise RefusedError(f"the cluster's queue belongs to the spec named {name}; use that one")
        return latest

    @cached_property
    def volume_node(self) -> str | None:
        return self.objects.volume_node() if self.objects else None

    @cached_property
    def volume_host(self) -> Host | None:
        """The host whose folder is the server's volume, unless a storage class gives that."""
        return None if self.spec.queue.database else self._host_of_volume()

    def _host_of_volume(self) -> Host | None:
        queue, hosts, node = self.spec.queue, self.site.hosts, self.volume_node
        if node and queue.storage_class:
            raise RefusedError(f"the queue's database is on {node}; storage_class needs `gpuyard down` first")
        if not hosts or queue.storage_class or (not node and self.objects and self.objects.claim()):
            return None
        by_name = {
            name: host for host in hosts for name in (host.transport.target.address, host.node) if name
        }
        if queue.host and queue.host not in by_name:
            raise RefusedError(
                f"queue.host: the cluster has no host {queue.host}", nearest(queue.host, by_name)
            )
        chosen, present = by_name[queue.host] if queue.host else None, by_name.get(node or "")
        if node and not (present or chosen):
            raise RefusedError(
                f"{node} has the queue's database; keep it in the spec, or take a `gpuyard backup`, and name "
                "the host for a new database in `host` under [queue]"
            )
        if present and chosen and chosen != present:
            raise RefusedError(f"queue.host: the database is on {node}, and moves only when that host leaves")
        return present or chosen or hosts[0]

    @property
    def replaces_volume(self) -> bool:
        return bool(self.volume_node and self.volume_host and self.volume_host.node != self.volume_node)

    @cached_property
    def sharing(self) -> Sharing:
        if (given := self.spec.queue.shared_folders) is not None:
            return Sharing([SharedFolder(posixpath.normpath(each)) for each in given], {})
        before = self.installed.values["up"]["sharedFolders"] if self.installed else []
        found = find_sharing(self.site.hosts) or Sharing([*map(SharedFolder, before)], {})
        # Waiting jobs count on these, and would write to folders that are wiped.
        for path in sorted(set(before) - {each.path for each in found.folders}):
            where = listed(found.lacking.get(path, ["every host"])[:5])
            raise RefusedError(
                f"jobs have {path}, which is not mounted on {where}; mount it, or list the folders that "
                "remain in shared_folders under [queue]"
            )
        return found

    @cached_property
    def values(self) -> Json:
        return chart_values(self.spec, self.site, self.volume_host, self.sharing.folders)

    @property
    def values_for_move(self) -> Json | None:
        """The values under which one server moves the queue from its volume to PostgreSQL, if that is due."""
        before = self.installed.values["server"].get("database") if self.installed else None
        if before and not self.spec.queue.database:
            raise RefusedError(
                f"the queue is in {before['url']}; keep `database` under [queue], or go back to SQLite with "
                "`gpuyard down`, `up` and `restore`"
            )
        is_on_volume = self.installed and (not before or before.get("standby") is False)
        if not (is_on_volume and self.spec.queue.database):
            return None
        values = chart_values(self.spec, self.site, self._host_of_volume(), self.sharing.folders)
        values["server"]["database"]["standby"] = False
        return values

    @cached_property
    def new_password(self) -> str | None:
        """The database's password, if one is given and the cluster has another or none."""
        if not (self.spec.queue.database and (password := os.environ.get("PGPASSWORD"))):
            return None
        return None if self.objects and self.objects.database_password() == password else password

    @cached_property
    def person(self) -> Person:
        return administrator_of(self.spec, self.site)

    @cached_property
    def missing_labels(self) -> dict[str, dict[str, str]]:
        present = self.objects.node_labels() if self.objects and self.site.hosts else {}
        wanted = {
            host.node: {POOL_LABEL: label_value(host.pool), SPEC_LABEL: label_value(self.spec.name)}
            for host in self.site.hosts
        }
        return {
            node: labels
            for node, labels in wanted.items()
            if node in present and not labels.items() <= present[node].items()
        }

    def url(self) -> str | None:
        """None while a load balancer has no address."""
        server, address = self.values["server"], host_address(self.spec, self.site, self.volume_host)
        is_balanced = server["serviceType"] == "LoadBalancer"
        if is_balanced and not self.spec.queue.address:
            address = self.objects.balancer_address() if self.objects else None
        port = server.get("nodePort") if server["serviceType"] == "NodePort" else SERVICE_PORT
        return f"https://{f'[{address}]' if ':' in address else address}:{port}" if address else None

    def release_changes(self) -> list[str]:
        return list(self._changes_to(self.installed) if self.installed else self._first_installation())

    def _first_installation(self) -> Iterator[str]:
        if self.values["agents"]:
            yield f"Start the agent on the nodes of {listed(self.values['pools'])}"
        if url := self.spec.queue.database:
            where = f"in {url}, and a standby"
        elif host := self.volume_host:
            where = f"in {VOLUME_FOLDER} on {host.node}"
        else:
            where = f"on a volume of the {self.spec.queue.storage_class or 'default'} storage class"
        yield f"Start the queue's server at {self.url() or 'a new load balancer'}, with its database {where}"
        if folders := [each.path for each in self.sharing.folders]:
            yield f"Give jobs {listed(folders)}, which all hosts share"

    def _changes_to(self, installed: Revision) -> Iterator[str]:
        assert self.objects
        if self.values_for_move:
            yield f"Move the queue's database to {self.spec.queue.database}, and start a standby"
        if self.replaces_volume and self.volume_host:
            yield f"Start an EMPTY queue on {self.volume_host.node}; the old one stays on {self.volume_node}"
        if changed := [
            str(each) for each in value_differences(_readable(installed.values), _readable(self.values))
        ]:
            yield f"Update the agent and the queue's server, while jobs go on running: {'; '.join(changed)}"
        elif installed.status != "deployed":
            yield "Finish the interrupted installation of the agent and the queue's server"
        elif not self.objects.is_whole(len(self.values["pools"]) if self.values["agents"] else 0):
            yield "Put back what is missing of the agent and the queue's server"

    def changes(self) -> list[str]:
        changes = self.release_changes()
        if self.new_password:
            changes.append("Give the queue's server the database's password from PGPASSWORD")
        if self.missing_labels:
            changes.append(f"Let {listed(self.missing_labels)} take jobs")
        if self.objects and not changes and (obstacle := self.objects.server_obstacle()):
            changes.append(f"Wait for {obstacle}")
        if not (self.installed and (url := self.url()) and is_logged_in(url, self.person.name)):
            changes.append(f"Log you in to the queue, where your jobs run as {self.person.name}")
        return changes


def _readable(values: Json) -> Json:
    """The values with config.toml's text as a table, so that its keys are compared."""
    server = dict(values["server"])
    return values | {"settings": tomllib.loads(server.pop("config")), "server": server}
