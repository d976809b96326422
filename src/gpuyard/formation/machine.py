"""What a host must have to be a node, beyond its survey: addresses, ports, clock, memory and disk."""

import json
import re
import shlex
import time
from collections.abc import Callable
from dataclasses import dataclass
from ipaddress import IPv4Address, IPv4Interface, IPv4Network

from gpuyard.common.errors import HostError
from gpuyard.hosts.scripts import with_base
from gpuyard.hosts.survey.reading import Shell

_LIBRARY = "formation/machine"


@dataclass(frozen=True)
class Address:
    interface: IPv4Interface
    device: str
    mtu: int


@dataclass(frozen=True)
class Route:
    network: IPv4Network
    device: str
    source: str | None
    metric: int


@dataclass(frozen=True)
class Space:
    folder: str
    free: int
    size: int


@dataclass(frozen=True)
class Machine:
    clock_offset_s: float
    """The least by which its clock is ahead of this machine's. Negative if it is behind."""
    machine_id: str
    cpus: int
    memory_mib: int
    swap: list[str]
    has_cgroup_v2: bool
    space: list[Space]
    listeners: dict[int, str]
    """The name of the process on each TCP port."""
    name_servers: list[str]
    firewalls: list[str]
    leftovers: list[str]
    """Paths that an earlier Kubernetes has left."""
    addresses: list[Address]
    routes: list[Route]

    def address_for(self, is_wanted: Callable[[IPv4Address], bool]) -> Address | None:
        """Choose among the wanted addresses: the default route's, or else the only one."""
        wanted = [each for each in self.addresses if is_wanted(each.interface.ip)]
        for route in sorted(self.routes, key=lambda each: each.metric):
            on_device = [each for each in wanted if each.device == route.device]
            if not route.network.prefixlen and on_device:
                return next(
                    (each for each in on_device if str(each.interface.ip) == route.source), on_device[0]
                )
        return wanted[0] if len(wanted) == 1 else None


def read_machine(shell: Shell) -> Machine:
    started = time.time()
    output = shell(f"{with_base(_LIBRARY)}machine")
    try:
        return parse_machine(output, started, time.time())
    except (ValueError, LookupError) as error:
        raise HostError("its network and disks could not be read; it needs iproute2 and coreutils") from error


def parse_machine(output: str, started: float, ended: float) -> Machine:
    lines = {name: value for name, _, value in (line.partition(" ") for line in output.splitlines())}
    values = {name: [*filter(None, value.split(";"))] for name, value in lines.items()}
    clock = int(values["clock"][0])
    return Machine(
        clock_offset_s=max(clock - ended, 0) + min(clock + 1 - started, 0),
        machine_id="".join(values["machine-id"]),
        cpus=int(values["cpus"][0]),
        memory_mib=int(values["memory"][0]) >> 10,
        swap=values["swap"],
        has_cgroup_v2=values["cgroups"] == ["cgroup2fs"],
        space=[
            Space(folder, int(block) * int(free), int(block) * int(size))
            for folder, block, free, size in map(str.split, values["space"])
        ],
        listeners=dict(map(_listener, values["listeners"])),
        name_servers=values["name-servers"],
        firewalls=values["firewalls"],
        leftovers=values["leftovers"],
        addresses=[
            Address(IPv4Interface((each["local"], each["prefixlen"])), link["ifname"], link["mtu"])
            for link in json.loads(lines["addresses"])
            for each in link.get("addr_info", ())
            if each.get("scope") == "global"
        ],
        routes=[
            Route(
                IPv4Network(each["dst"].replace("default", "0.0.0.0/0")),
                each.get("dev", ""),
                each.get("prefsrc"),
                each.get("metric", 0),
            )
            for each in json.loads(lines["routes"])
        ],
    )


def _listener(line: str) -> tuple[int, str]:
    name = re.search(r'\(\("([^"]*)"', line)
    return int(line.split()[3].rpartition(":")[2]), name[1] if name else "a process"


def owner_of(shell: Shell, address: str) -> str | None:
    """Return the Ethernet address of whatever has an IP address on the host's subnet."""
    output = shell(f"{with_base(_LIBRARY)}{shlex.join(['answers_arp', address])} 2> /dev/null || :")
    return output.split()[-1] if "lladdr" in output else None
