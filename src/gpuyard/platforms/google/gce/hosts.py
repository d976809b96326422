"""The instances as a spec of hosts. `render` works offline, so `plan` and `apply` note where each one is."""

from collections.abc import Mapping, Sequence

import tomlkit

from gpuyard.common.json_types import Json
from gpuyard.platforms.google.service import last_part
from gpuyard.platforms.idempotency import recall, remember
from gpuyard.platforms.interface import File, Rendering
from gpuyard.platforms.pools import machine_names, required
from gpuyard.platforms.virtual_machines import HOST_KEYS
from gpuyard.spec.schema import ClusterSpec

_SSH_CONFIG = "ssh_config"


def allowed_zones(spec: ClusterSpec, pool: str) -> list[str]:
    return spec.pools[pool].zones or [required(spec.gce).zone]


def zones_of(spec: ClusterSpec, pool: str) -> dict[str, str]:
    """Return the zone that each of the pool's instances is tried in first, by the instance's name."""
    zones = allowed_zones(spec, pool)
    return {name: zones[index % len(zones)] for index, name in enumerate(machine_names(spec, pool))}


def is_public(live: Json) -> bool:
    return bool(live["networkInterfaces"][0]["accessConfigs"])


def _subject(spec: ClusterSpec) -> str:
    return f"gce instances {required(spec.gce).project} {spec.name}"


def _host_name(spec: ClusterSpec, name: str, zone: str, has_address: bool) -> str:
    """Return what `gcloud compute config-ssh` calls an instance, or else its name inside the network."""
    parts = required(spec.gce).project.split(":")
    return f"{name}.{zone}." + (".".join(parts) if has_address else f"c.{'.'.join(reversed(parts))}.internal")


def remember_hosts(spec: ClusterSpec, by_slot: Mapping[str, Json]) -> None:
    names = {
        slot: _host_name(spec, each["name"], last_part(each["zone"]), is_public(each))
        for slot, each in by_slot.items()
    }
    remember(_subject(spec), names)


def render_hosts(spec: ClusterSpec) -> Rendering:
    gce, seen, result = required(spec.gce), recall(_subject(spec)), Rendering()
    hosts = {
        pool: [
            seen.get(name) or _host_name(spec, name, zone, bool(gce.public_ip))
            for name, zone in zones_of(spec, pool).items()
        ]
        for pool in spec.pools
    }
    if any(name not in seen for pool in spec.pools for name in machine_names(spec, pool)):
        result.notes.append(
            "hosts.toml assumes each new instance's zone; render again after `plan` or `apply`"
        )
    document = spec.model_dump(
        include={"name", "known_good", "ssh", "kubernetes", "mirrors"}, exclude_unset=True
    )
    document["pools"] = {
        name: {"hosts": hosts[name], **pool.model_dump(include=HOST_KEYS, exclude_unset=True)}
        for name, pool in spec.pools.items()
    }
    private = [each for names in hosts.values() for each in names if each.endswith(".internal")]
    if private and gce.public_ip is None and not spec.ssh.config:
        document.setdefault("ssh", {})["config"] = _SSH_CONFIG
        result.files.append(File(_SSH_CONFIG, _tunnels(gce.project, private)))
    # A driver's or a mirror's URL can hold a password.
    result.files.append(File("hosts.toml", tomlkit.dumps({"version": 1, **document}), is_private=True))
    result.notes.append(f"once they run, {preparation(spec)}")
    return result


def tunnel_command(project: str, name: str, zone: str) -> str:
    """Return the ProxyCommand for Identity-Aware Proxy, for which Google's SDKs have no client."""
    place = f"--project={project} --zone={zone}"
    return f"gcloud compute start-iap-tunnel {name} %p --listen-on-stdin {place} --verbosity=warning"


def _tunnels(project: str, hosts: Sequence[str]) -> str:
    """Write an SSH config that goes through Identity-Aware Proxy, except from inside the network."""
    lines = ["Include ~/.ssh/config"]
    for host in hosts:
        name, zone = host.split(".")[:2]
        lines += [
            f'Match originalhost {host} !exec "getent hosts %n > /dev/null"',
            f"  ProxyCommand {tunnel_command(project, name, zone)}",
        ]
    return "\n".join([*lines, ""])


def preparation(spec: ClusterSpec) -> str:
    if required(spec.gce).public_ip:
        return "`gcloud compute config-ssh` and `gpuyard apply hosts.toml` prepare them as hosts"
    return "`gpuyard apply hosts.toml` prepares them as hosts; their downloads need Cloud NAT or [mirrors]"
