"""Handing a platform's VMs to the forming of a cluster, as a spec of hosts that SSH reaches."""

import re
from abc import abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from contextlib import closing
from dataclasses import replace
from functools import cached_property, partial
from pathlib import Path
from shutil import which

from gpuyard.common.errors import GpuyardError, HostLostError, RefusedError
from gpuyard.common.files import read_text, replace_file
from gpuyard.common.host_names import parse_targets
from gpuyard.common.json_types import Json
from gpuyard.common.parallel import check_interrupt, in_parallel
from gpuyard.platforms.infrastructure import (
    SYSTEM_POOL,
    Infrastructure,
    VirtualMachine,
    system_pool_obstacles,
)
from gpuyard.platforms.interface import PlanRequest
from gpuyard.platforms.ssh_key import SshKey
from gpuyard.remote.ssh import Login, SshTransport
from gpuyard.spec.kubernetes import API_PORT
from gpuyard.spec.schema import ClusterSpec, Pool

HOST_KEYS = {"gpu", "gpus_per_node", "driver", "runtime", "agent", "mig", "labels", "taints"}
"""The keys of a pool that are for its machines as hosts."""
_SHARED_KEYS = {"name", "known_good", "kubernetes", "mirrors", "queue"}
_PUBLIC_KEY = re.compile(r"(ssh|ecdsa)-[-a-z0-9]+ [A-Za-z0-9+/=]+")
# A first boot holds the package manager's lock, and may still be installing a vGPU's driver.
_AWAIT_BOOT = "if command -v cloud-init > /dev/null; then cloud-init status --wait > /dev/null || :; fi"
_BOOT_S = 1200
# sshd drops logins beyond ten at once, and all may go through one host.
_LOGINS_AT_ONCE = 8


class VirtualMachines(Infrastructure):
    """A platform that only has VMs, on which gpuyard forms the cluster."""

    @property
    @abstractmethod
    def key_tags(self) -> Mapping[str, str | None]:
        """For each of the spec's VMs, the tag of its SSH key. One that `up` did not make has none."""

    @abstractmethod
    def machines(self) -> list[VirtualMachine]:
        """List the cluster's VMs that run."""

    @abstractmethod
    def cluster_address(self) -> str:
        """Return the address at which this machine reaches the cluster's API and the queue."""

    @property
    def has_machines(self) -> bool:
        return any(self.key_tags.values())

    @property
    def is_own(self) -> bool:
        return self.request.is_whole_cluster or self.has_machines

    @cached_property
    def ssh_key(self) -> SshKey:
        return SshKey(self.spec.ssh, self.folder, self.has_machines)

    @property
    def control_plane_name(self) -> str:
        return f"{self.spec.name}-{SYSTEM_POOL}-1"

    @property
    def ports(self) -> list[int]:
        return [API_PORT, self.spec.queue.port]

    def missing_programs(self) -> Iterator[str]:
        if not (which("ssh") and which("ssh-keygen")):
            yield "ssh is not on PATH; install OpenSSH's client"

    def obstacles(self) -> Iterator[str]:
        yield from system_pool_obstacles(self.spec)
        if not self.has_machines:
            return
        try:
            tag = self.ssh_key.tag
        except RefusedError as error:
            # A plan needs the key only for new VMs, and then says so itself.
            yield from [str(error)] * self.request.is_whole_cluster
            return
        if other := next((name for name, each in self.key_tags.items() if each not in (None, tag)), None):
            yield f"{other} was made for another SSH user or key; name those under [ssh]"

    def with_spec(self, spec: ClusterSpec) -> PlanRequest:
        return replace(self.request, spec=spec, ssh_key=self.ssh_key)

    def host_settings(self, pool: Pool) -> Json:
        return pool.model_dump(include=HOST_KEYS, exclude_unset=True)

    def host_document(self, earlier_pools: Mapping[str, Pool]) -> Json:
        """Wait until SSH reaches each VM, and describe them all, with those of pools that are to go."""
        spec, machines = self.pool_request().spec, self.machines()
        if not any(each.name == self.control_plane_name for each in machines):
            raise GpuyardError(f"{self.control_plane_name}, the control plane, does not run; start it")
        config = self._write_ssh_config(machines)
        in_parallel(lambda each: self._await_login(each.name, config), machines, _LOGINS_AT_ONCE)
        document = spec.model_dump(include=_SHARED_KEYS, exclude_unset=True)
        settings = {
            name: pool.model_dump(include=HOST_KEYS, exclude_unset=True)
            for name, pool in earlier_pools.items()
        } | {name: self.host_settings(pool) for name, pool in spec.pools.items()}
        pools: Json = {}
        for each in machines:
            pools.setdefault(each.pool, {"hosts": [], **settings.get(each.pool, {})})["hosts"].append(
                each.name
            )
        address = self.cluster_address()
        # A cloud's network drops packets whose source is a pod's address.
        kubernetes = {"pod_network": "vxlan", "kubeconfig": str(self.folder / "kubeconfig")}
        kubernetes |= document.get("kubernetes", {})
        return document | {
            "pools": pools,
            "ssh": {"config": str(config)},
            "kubernetes": kubernetes
            | {"control_plane": [self.control_plane_name], "names": [address, *spec.kubernetes.names]},
            "queue": {"address": address} | document.get("queue", {}),
        }

    def _await_login(self, name: str, config: Path) -> None:
        def progress() -> str | None:
            check_interrupt()
            try:
                transport.run(_AWAIT_BOOT, max(self.retries.wait_s, 60))
            except HostLostError as error:
                return str(error)
            return None

        with closing(SshTransport(parse_targets(name)[0], Login(config=str(config)))) as transport:
            replace(self.retries, wait_s=min(self.retries.wait_s, _BOOT_S)).wait(name, progress)

    def _known_hosts(self) -> list[str]:
        path = self.folder / "known_hosts"
        return read_text(path).splitlines() if path.exists() else []

    def known_names(self) -> set[str]:
        """Name the VMs that run and have been reached before. One that was made anew is not among them."""
        ids = {line.partition(" ")[0] for line in self._known_hosts()}
        return {each.name for each in self.machines() if each.id in ids}

    def _learn_host_keys(self, machines: Sequence[VirtualMachine]) -> Path:
        """Take each VM's keys from the platform's API, so that none is trusted on first sight."""
        path, ids, lines = self.folder / "known_hosts", {each.id for each in machines}, self._known_hosts()

        def progress(machine: VirtualMachine) -> str | None:
            keys = [found[0] for each in machine.host_keys() if (found := _PUBLIC_KEY.match(each))]
            lines.extend(f"{machine.id} {key}" for key in keys)
            return None if keys else "booting; it has not shown its SSH host keys yet"

        missing = ids - {line.partition(" ")[0] for line in lines}
        for machine in (each for each in machines if each.id in missing):
            replace(self.retries, wait_s=min(self.retries.wait_s, _BOOT_S)).wait(
                machine.name, partial(progress, machine)
            )
            replace_file(path, "".join(f"{line}\n" for line in lines).encode())
        return path

    def _write_ssh_config(self, machines: Sequence[VirtualMachine]) -> Path:
        self.folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        common = {
            "User": self.ssh_key.user,
            "IdentityFile": _quoted(self.ssh_key.path),
            "IdentitiesOnly": "yes",
            "UserKnownHostsFile": _quoted(self._learn_host_keys(machines)),
        }
        # The first value of an option counts, so the spec's own config comes first and the user's last.
        lines = [f"Include {_quoted(self.spec.ssh.config)}"] if self.spec.ssh.config else []
        for each in machines:
            options = {"HostName": each.address, "HostKeyAlias": each.id, **each.ssh_options, **common}
            lines += [f"Host {each.name}", *(f"  {key} {value}" for key, value in options.items())]
        path = self.folder / "ssh_config"
        replace_file(path, "\n".join([*lines, "Host *", "  Include ~/.ssh/config", ""]).encode())
        return path


def check_is_of_cluster(request: PlanRequest, tag: str | None) -> None:
    """Refuse a VM that a cluster is to have, if gpuyard has no login there."""
    if request.ssh_key and not tag:
        raise RefusedError(
            "`up` did not make this VM, so it has no login for gpuyard; give the pool a new name and --prune "
            "the old one, or run `up` on a spec that lists the VMs as hosts"
        )


def _quoted(path: str | Path) -> str:
    return '"{}"'.format(str(path).translate(str.maketrans({"\\": "\\\\", '"': '\\"', "%": "%%"})))
