"""Planning all that a host needs before it joins, and keeps afterwards."""

from collections.abc import Sequence

from gpuyard.bundle.contents import CNI_PLUGINS, Bundle
from gpuyard.common.text import counted, listed
from gpuyard.formation.host import installed_version, is_joined
from gpuyard.formation.machine import Machine
from gpuyard.formation.plan import control_plane, network
from gpuyard.formation.plan.containerd import CNI_FOLDER, plan_containerd
from gpuyard.formation.plan.context import NodeContext, image_upload, installation
from gpuyard.formation.plan.units import fixed_file, unit_file
from gpuyard.hosts.journal import Undo, action
from gpuyard.hosts.plan.steps import PlanDraft, Step
from gpuyard.hosts.scripts import Call
from gpuyard.hosts.survey.manifest import ROSTER

_KUBELET = "kubelet.service"
# kubeadm writes the files that are named here, and starts the service.
_KUBELET_UNIT = """[Unit]
Description=The Kubernetes node agent
Wants=network-online.target containerd.service
After=network-online.target containerd.service
ConditionPathExists=/var/lib/kubelet/config.yaml
StartLimitIntervalSec=0

[Service]
EnvironmentFile=-/var/lib/kubelet/kubeadm-flags.env
ExecStart=/usr/local/bin/kubelet --config=/var/lib/kubelet/config.yaml \\
  --kubeconfig=/etc/kubernetes/kubelet.conf \\
  --bootstrap-kubeconfig=/etc/kubernetes/bootstrap-kubelet.conf $KUBELET_KUBEADM_ARGS
Restart=always
RestartSec=2

[Install]
WantedBy=multi-user.target
"""


def plan_node(draft: PlanDraft, node: NodeContext, machine: Machine) -> None:
    roster, contents = node.roster, node.bundle.contents
    reason = f"it has {counted(len(roster.members), 'member')}"
    files = (fixed_file(draft, ROSTER, roster.as_text()),)
    draft.add(Step("roster", f"Record the cluster {roster.name}", reason, files, is_for_cluster=True))
    network.plan_forwarding(draft)
    plan_containerd(draft, node)
    _plan_programs(draft, node)
    is_leader = node.member.is_control_plane
    plan_images(draft, node.bundle, contents.images if is_leader else contents.node_images)
    network.plan_pod_network(draft, node)
    if is_leader:
        control_plane.plan_upkeep(draft, node)
        if is_joined(draft.facts):
            control_plane.plan_virtual_ip(draft, node, machine)


def _plan_programs(draft: PlanDraft, node: NodeContext) -> None:
    facts = draft.facts
    # kubeadm goes last, since its version stands for kubectl's too.
    is_stale = installed_version(facts, "kubeadm") != node.version
    names = ["kubectl", "kubeadm"] if is_stale else []
    # A node's kubelet is replaced only once the node is drained.
    if installed_version(facts, "kubelet") != node.version and not is_joined(facts):
        names.insert(0, "kubelet")
    programs = node.programs(*names)
    plugins = node.programs(*(name for name in CNI_PLUGINS if not facts.exists(f"{CNI_FOLDER}/{name}")))
    unit = unit_file(draft, _KUBELET, _KUBELET_UNIT)
    parts = [f"{listed(sorted(names))} {node.version}"] if names else []
    parts += ["the CNI plugins"] if plugins else []
    step = Step(
        "kubernetes",
        f"Install {', and '.join(parts) or 'the kubelet as a service'}",
        "the cluster runs that release" if names else "a node needs it",
        (unit,),
        (
            installation("/usr/local/bin", programs),
            installation(CNI_FOLDER, plugins),
            ("enable_unit", _KUBELET),
        ),
        Undo()
        if unit.old
        else Undo(before=(action("disable-service", _KUBELET),), after=(action("reload-services"),)),
        uploads=programs + plugins,
        is_for_cluster=True,
    )
    draft.add(step, needed=bool(parts) or not facts.is_enabled(_KUBELET))


def plan_images(draft: PlanDraft, bundle: Bundle, names: Sequence[str]) -> None:
    """Load and pin the images. Earlier ones that are not named become the kubelet's to delete."""
    loaded = [row[0] for row in draft.facts.rows("images")]
    architecture = draft.facts.architecture or ""
    uploads = {name: image_upload(bundle, name, architecture) for name in names if name not in loaded}
    calls: list[Call] = [("load_image", name, upload.destination) for name, upload in uploads.items()]
    calls += [("release_image", name) for name in loaded if name not in names]
    step = Step(
        "images",
        f"Load {counted(len(uploads), 'image')}",
        f"it lacks {listed(name.rpartition('/')[2] for name in uploads)}" if uploads else "",
        calls=tuple(calls),
        undo=Undo(before=(action("remove-images"),)),
        uploads=tuple(uploads.values()),
        is_for_cluster=True,
    )
    draft.add(step, needed=bool(uploads))
