"""Made-up hosts and clusters, for planning without any host."""

import json
import time
from ipaddress import IPv4Interface

from gpuyard.bundle.choose import choose_bundle
from gpuyard.formation.api import ClusterState, node_view
from gpuyard.formation.cluster_plan import ClusterPlan
from gpuyard.formation.host import Host
from gpuyard.formation.layout import newest_roster
from gpuyard.formation.machine import parse_machine
from gpuyard.formation.roster import read_roster
from gpuyard.formation.situation import Situation, find_leavers, wanted_roster
from gpuyard.hosts.plan.context import PoolContext
from gpuyard.hosts.survey.manifest import ROSTER
from gpuyard.remote.transport import Transport
from gpuyard.spec.load import check_text
from tests.support.surveys import SurveyedHost

VERSION = "1.34.3"


class MadeUpHost(SurveyedHost):
    """`lines` are what formation/machine.sh prints."""

    def __init__(self, root, name, address):
        super().__init__(root)
        self.name = name
        self.with_driver().add(host_name=name, programs="\nnft\nnvidia-ctk")
        self.lines = {
            "clock": int(time.time()),
            "machine-id": f"id-of-{name};",
            "cpus": "64;",
            "memory": "500000000;",
            "cgroups": "cgroup2fs;",
            "space": "/var/lib 4096 100000000 200000000;",
            "listeners": 'LISTEN 0 128 [::]:22 [::]:* users:(("sshd",pid=1,fd=3));',
            "name-servers": "10.0.0.1;",
            **dict.fromkeys(("swap", "firewalls", "leftovers"), ""),
        }
        self.network(address)

    def network(self, *addresses, has_default=True):
        found = [(f"eth{index}", IPv4Interface(each)) for index, each in enumerate(addresses)]
        links = [
            {
                "ifname": device,
                "mtu": 1500,
                "addr_info": [
                    {"local": str(each.ip), "prefixlen": each.network.prefixlen, "scope": "global"}
                ],
            }
            for device, each in found
        ]
        routes = [
            {"dst": str(each.network), "dev": device, "prefsrc": str(each.ip)} for device, each in found
        ]
        routes += [{"dst": "default", "dev": "eth0"}] * has_default
        self.lines |= {"addresses": json.dumps(links), "routes": json.dumps(routes)}

    def machine(self):
        output = "".join(f"{name} {value}\n" for name, value in self.lines.items())
        return parse_machine(output, time.time() - 20, time.time())


class MadeUpSite:
    def __init__(self, folder):
        self.folder, self.hosts, self.cluster = folder, {}, None

    def add(self, *numbers):
        for number in numbers:
            name = f"gpu{number:02}"
            self.hosts[name] = MadeUpHost(self.folder / name, name, f"10.0.0.{10 + number}/24")
        return [self.hosts[f"gpu{number:02}"] for number in numbers]

    def plan(self, settings='control_plane = "gpu01"', hosts=None, pool="", unread=(), version=VERSION):
        """`unread` are listed hosts that don't answer."""
        text = (
            f'name = "lab"\n[kubernetes]\nkubeconfig = "kubeconfig"\n{settings}\n'
            f"[pools.a]\nhosts = {hosts or list(self.hosts)}\n{pool}"
        )
        checked = check_text(text, self.folder)
        assert checked.spec, checked.problems
        spec = checked.spec
        context = PoolContext("a", spec.pools["a"], spec.mirrors, [])
        targets = spec.pools["a"].targets()
        read = [self._read(target, context) for target in targets if target.name not in unread]
        lost = {target: "no answer" for target in targets if target.name in unread}
        found = Situation(spec, read, lost, newest_roster(spec.name, read), cluster=self.cluster)
        roster = wanted_roster(found)
        return ClusterPlan(found, choose_bundle(spec, None, version), roster, find_leavers(found, roster, []))

    def _read(self, target, context):
        host = self.hosts[target.name]
        facts = host.facts()
        return Host(context, Transport(target), facts, host.machine(), read_roster(facts), target.name)

    def form(self, *arguments, version=VERSION, **options):
        """Leaves the records that carrying out the plan would."""
        roster = self.plan(*arguments, version=version, **options).roster
        for member in roster.members:
            host = self.hosts[member.host]
            host.write(ROSTER[1:], roster.as_text())
            host.write("facts/membership", "control-plane" if member.is_control_plane else "worker")
            programs = ("kubeadm", "kubelet", *["kube-apiserver"] * member.is_control_plane)
            host.write("facts/kubernetes", "\n".join(f"{name} v{version}" for name in programs))
        self.has_nodes(*(member.node for member in roster.members), version=version)
        return roster

    def has_nodes(self, *names, version=VERSION, kubelet=None):
        nodes = {name: node_view({"metadata": {"name": name, "resourceVersion": "1"}}) for name in names}
        config = {"kubernetesVersion": f"v{version}"} if version else {}
        self.cluster = ClusterState(nodes, config, {"failSwapOn": False} if kubelet is None else kubelet)


def previews(plan):
    return {host.name: each for host, each in plan.previews.items()}


def refusals(plan):
    """All of them, a line each, with the host's name in front."""
    lines = [f"{name}: {text}" for name, each in previews(plan).items() for text in each.refusals]
    return "\n".join([*lines, *plan.refusals])
