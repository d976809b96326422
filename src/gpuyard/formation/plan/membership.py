"""The steps in which kubeadm runs: starting the cluster, joining it, and upgrading."""

from gpuyard.formation.host import installed_version, is_joined
from gpuyard.formation.kubeadm_config import Invitation, join_config
from gpuyard.formation.machine import Machine
from gpuyard.formation.plan.context import NodeContext
from gpuyard.formation.plan.control_plane import PROGRAM, plan_virtual_ip
from gpuyard.hosts.apply.step_scripts import encoded
from gpuyard.hosts.journal import Undo, action
from gpuyard.hosts.plan.steps import PlanDraft, Step
from gpuyard.hosts.scripts import Call

_INIT_CONFIG = "/etc/gpuyard/kubeadm.yaml"
_RESET = Undo(before=(action("reset-node"),))


def plan_init(draft: PlanDraft, node: NodeContext, machine: Machine, config: str) -> None:
    if is_joined(draft.facts):
        return
    plan_virtual_ip(draft, node, machine)
    step = Step(
        "init",
        "Start the cluster with kubeadm init",
        "there is none yet",
        (draft.file(_INIT_CONFIG, config),),
        (("kubeadm_init", _INIT_CONFIG),),
        _RESET,
        is_for_cluster=True,
    )
    draft.add(step, needed=True)


def plan_join(draft: PlanDraft, node: NodeContext, machine: Machine, invitation: Invitation | None) -> None:
    """Without an invitation, the step is only a preview."""
    if is_joined(draft.facts):
        return
    role = "control-plane" if node.member.is_control_plane else "worker"
    calls: tuple[Call, ...] = ()
    if invitation:
        config = join_config(node.member, draft.pool, invitation)
        calls = (("kubeadm_join", role, encoded(config), encoded(invitation.discovery)),)
    title = f"Join the {'control plane' if node.member.is_control_plane else 'cluster'} with kubeadm"
    draft.add(Step("join", title, "it is no node yet", calls=calls, undo=_RESET, is_for_cluster=True), True)
    if node.member.is_control_plane:
        plan_virtual_ip(draft, node, machine)


def plan_control_plane_upgrade(draft: PlanDraft, node: NodeContext, is_first: bool) -> None:
    """`is_first` says that the cluster's own record still has the old release."""
    running = installed_version(draft.facts, "kube-apiserver")
    if not (is_joined(draft.facts) and node.member.is_control_plane):
        return
    # That check wants a pod to run within 15 s, which a cluster that is full of jobs may not manage.
    apply = ("apply", "--yes", "--ignore-preflight-errors=CreateJob", f"v{node.version}")
    upgrade = apply if is_first else ("node",)
    step = Step(
        "upgrade",
        f"Back up etcd, and upgrade its control plane to {node.version}",
        f"it runs {running}",
        calls=((PROGRAM, "backup"), ("kubeadm", "upgrade", *upgrade)),
        is_for_cluster=True,
    )
    draft.add(step, needed=running != node.version)


def plan_kubelet_upgrade(draft: PlanDraft, node: NodeContext) -> None:
    if not is_joined(draft.facts):
        return
    running, uploads = installed_version(draft.facts, "kubelet"), node.programs("kubelet")
    step = Step(
        "upgrade-kubelet",
        f"Upgrade its kubelet to {node.version}",
        f"it has {running}",
        calls=(("upgrade_kubelet", node.member.node, node.version, uploads[0].destination),),
        disrupts=True,
        # Programs outside the cluster don't notice.
        nodes=(),
        uploads=uploads,
        is_for_cluster=True,
    )
    draft.add(step, needed=running != node.version)
