"""Planning what a control-plane host runs beside Kubernetes: backups, renewals and the virtual IP."""

from ipaddress import IPv4Address

from gpuyard.formation.machine import Machine
from gpuyard.formation.plan.context import NodeContext
from gpuyard.formation.plan.packages import require_package
from gpuyard.formation.plan.units import add_services, program_file, program_path
from gpuyard.hosts.journal import Undo, action
from gpuyard.hosts.plan.package_managers import OWN_FILE
from gpuyard.hosts.plan.steps import PlanDraft, Step

_NAME = "control-plane"
PROGRAM = program_path(_NAME)

_KEEPALIVED_CONFIG = "/etc/gpuyard/keepalived.conf"
_KEEPALIVED_UNIT = f"""[Unit]
Description=Hold the Kubernetes API's address while this host is fit for it
Wants=network-online.target
After=network-online.target
StartLimitIntervalSec=0

[Service]
RuntimeDirectory=gpuyard-virtual-ip
ExecStart=keepalived --dont-fork --vrrp --use-file {_KEEPALIVED_CONFIG} \\
  --pid %t/gpuyard-virtual-ip/main.pid --vrrp_pid %t/gpuyard-virtual-ip/vrrp.pid
ExecReload=kill -HUP $MAINPID
Restart=always
RestartSec=5

[Install]
WantedBy=multi-user.target
"""


def _timed(name: str, description: str, command: str, calendar: str, spread: str) -> dict[str, str]:
    service = f"""[Unit]
Description={description}
After=containerd.service kubelet.service
ConditionPathExists=/etc/kubernetes/manifests/etcd.yaml

[Service]
Type=oneshot
ExecStart={PROGRAM} {command}
"""
    timer = f"""[Unit]
Description={description}

[Timer]
OnCalendar={calendar}
RandomizedDelaySec={spread}
Persistent=true

[Install]
WantedBy=timers.target
"""
    return {f"gpuyard-{name}.service": service, f"gpuyard-{name}.timer": timer}


def plan_upkeep(draft: PlanDraft, node: NodeContext) -> None:
    members = ",".join(f"{each.node}=https://{each.address}:2380" for each in node.roster.control_plane)
    step = Step(
        "upkeep",
        "Back up etcd every 6 hours, and renew the certificates when half of their year is over",
        "it is in the control plane",
        (program_file(draft, _NAME), draft.file("/etc/gpuyard/etcd", f"{OWN_FILE}members {members}\n")),
        undo=Undo(before=(action("remove-etcd-backups"),)),
    )
    units = _timed("etcd-backup", "Back up etcd", "backup", "00/6:00", "30min")
    # The spread keeps the hosts from restarting their API servers together.
    units |= _timed("certificates", "Renew the control plane's certificates", "renew", "daily", "23h")
    add_services(draft, step, units)
    if node.settings.virtual_ip:
        require_package(draft, "keepalived", "it moves the virtual IP between the control-plane hosts")


def plan_virtual_ip(draft: PlanDraft, node: NodeContext, machine: Machine) -> None:
    if not (address := node.settings.virtual_ip):
        return
    own = node.member.address
    # A host that has lost its address is refused, and this is then only a preview.
    device = next((each.device for each in machine.addresses if str(each.interface.ip) == own), "")
    peers = "".join(f"    {each.address}\n" for each in node.roster.control_plane if each.address != own)
    # Many switches drop multicast.
    unicast = peers and f"  unicast_src_ip {own}\n  unicast_peer {{\n{peers}  }}\n"
    # All hosts rank the same, so the address moves only when its holder is lost or unfit.
    config = f"""{OWN_FILE}global_defs {{
  script_user root
}}
vrrp_script api_server {{
  script "{PROGRAM} is-ready"
  interval 5
  timeout 5
  fall 2
  weight 50
}}
vrrp_instance kubernetes {{
  interface {device}
  virtual_router_id {int(IPv4Address(address)) % 255 + 1}
  priority 100
{unicast}  virtual_ipaddress {{
    {address}/32
  }}
  track_script {{
    api_server
  }}
}}
"""
    reason = "the API's address must outlive any one host"
    step = Step("virtual-ip", "Share the virtual IP", reason, (draft.file(_KEEPALIVED_CONFIG, config),))
    add_services(draft, step, {"gpuyard-virtual-ip.service": _KEEPALIVED_UNIT})
