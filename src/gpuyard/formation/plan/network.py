"""Planning a node's packet forwarding and its part of the pod network."""

from gpuyard.formation.plan.context import NodeContext
from gpuyard.formation.plan.packages import require_package
from gpuyard.formation.plan.units import add_services, fixed_file, program_file, program_path
from gpuyard.hosts.journal import Undo, action
from gpuyard.hosts.plan.package_managers import OWN_FILE
from gpuyard.hosts.plan.steps import PlanDraft, Step

_PROGRAM = "pod-network"
_VXLAN_HEADER_BYTES = 50
_UNIT = f"""[Unit]
Description=Connect this host's pods to those of the other hosts
Wants=network-online.target
After=network-online.target
Before=kubelet.service
StartLimitIntervalSec=0

[Service]
ExecStartPre={program_path(_PROGRAM)} once
ExecStart={program_path(_PROGRAM)} keep
Restart=always
RestartSec=5

[Install]
WantedBy=multi-user.target
"""


def plan_forwarding(draft: PlanDraft) -> None:
    sysctls = "net.ipv4.ip_forward = 1\nnet.bridge.bridge-nf-call-iptables = 1\n"
    files = (
        fixed_file(draft, "/etc/modules-load.d/gpuyard-node.conf", f"{OWN_FILE}overlay\nbr_netfilter\n"),
        draft.file("/etc/sysctl.d/99-zz-gpuyard-node.conf", OWN_FILE + sysctls),
    )
    reason = "pods' packets pass through the host"
    draft.add(
        Step("forwarding", "Forward packets", reason, files, (("enable_forwarding",),), is_for_cluster=True)
    )


def plan_pod_network(draft: PlanDraft, node: NodeContext) -> None:
    roster = node.roster
    require_package(draft, "nftables", "the rules for pods' traffic are made and removed with it")
    if roster.pod_network == "own":
        return
    mtu = min(member.mtu for member in roster.members)
    mtu -= _VXLAN_HEADER_BYTES if roster.pod_network == "vxlan" else 0
    lines = [
        f"network {roster.pod_network} {roster.pod_subnet} {roster.service_subnet} {mtu}\n",
        *(f"host {member.address} {member.pods}\n" for member in roster.members),
    ]
    step = Step(
        _PROGRAM,
        f"Connect its pods to the other hosts' by {roster.pod_network}, now and at each boot",
        "each host needs a way to every other host's pods",
        (program_file(draft, _PROGRAM), draft.file("/etc/gpuyard/pod-network", OWN_FILE + "".join(lines))),
        undo=Undo(before=(action("remove-pod-network"),)),
    )
    add_services(draft, step, {"gpuyard-pod-network.service": _UNIT})
