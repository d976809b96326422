"""Taking a node out of service, and putting it back."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from lightkube import ApiError
from lightkube.models.core_v1 import NodeSpec
from lightkube.models.meta_v1 import ObjectMeta
from lightkube.resources.core_v1 import Node, Pod

from gpuyard.kube.client import explained, open_client
from gpuyard.kube.names import HEALTHY, OFFERED, SERVER_LABEL
from gpuyard.kube.patience import call_patiently

CORDON_ANNOTATION = "gpuyard.io/cordoned"

_FIELD_MANAGER = "gpuyard-apply"
_RIGHTS = "it needs `get`, `list` and `patch` on nodes, `list` on pods and `create` on pods/eviction"
_GONE, _BUDGET_SPENT = 404, 429


@dataclass(frozen=True)
class NodeState:
    name: str
    uid: str | None
    boot_id: str | None
    is_ready: bool
    is_cordoned: bool
    has_own_cordon: bool
    allocatable: dict[str, str]
    agent_problems: list[str] | None = None
    """What gpuyard's agent finds wrong with the GPUs. None where it has not spoken."""


@dataclass(frozen=True)
class EvictablePod:
    """A pod that must leave a node before the node is drained."""

    namespace: str
    name: str
    has_controller: bool
    is_terminating: bool
    is_batch_job: bool
    """Whether gpuyard's queue made it. The queue deletes it when its task has ended."""

    def __str__(self) -> str:
        return f"{self.namespace}/{self.name}"


def _state(node: Node) -> NodeState:
    assert node.metadata is not None
    status = node.status
    from_agent = [each for each in (status and status.conditions) or () if each.type in (HEALTHY, OFFERED)]
    problems = [
        line for each in from_agent if each.status != "True" for line in (each.message or "").splitlines()
    ]
    return NodeState(
        name=node.metadata.name or "",
        uid=node.metadata.uid,
        boot_id=status.nodeInfo.bootID if status and status.nodeInfo else None,
        is_ready=any(
            (each.type, each.status) == ("Ready", "True") for each in (status and status.conditions) or ()
        ),
        is_cordoned=bool(node.spec and node.spec.unschedulable),
        has_own_cordon=CORDON_ANNOTATION in (node.metadata.annotations or {}),
        allocatable=(status and status.allocatable) or {},
        agent_problems=problems if from_agent else None,
    )


class Nodes:
    """The first call fails at once. The later ones wait for an API server that is away for a moment."""

    def __init__(self, kubeconfig: Path) -> None:
        self._client = open_client(kubeconfig)
        with explained("list the nodes", _RIGHTS):
            self._at_start = {state.name: state for state in map(_state, self._client.list(Node))}

    @property
    def names(self) -> list[str]:
        return list(self._at_start)

    def find(self, names: Sequence[str], boot_id: str | None) -> NodeState | None:
        """Find a host's node by its boot id, or else by name. Clouds name nodes as they like."""
        by_boot = [each for each in self._at_start.values() if boot_id and each.boot_id == boot_id]
        by_name = (self._at_start[name] for name in names if name in self._at_start)
        return by_boot[0] if len(by_boot) == 1 else next(by_name, None)

    def state(self, name: str) -> NodeState:
        return _state(call_patiently(f"read the node {name}", _RIGHTS, lambda: self._client.get(Node, name)))

    def cordon(self, name: str) -> None:
        """Cordon a node and mark the cordon as gpuyard's, unless it is cordoned already."""
        if not (state := self.state(name)).is_cordoned:
            metadata = ObjectMeta(name=name, uid=state.uid, annotations={CORDON_ANNOTATION: "gpuyard apply"})
            node = Node(metadata=metadata, spec=NodeSpec(unschedulable=True))
            apply = partial(self._client.apply, node, field_manager=_FIELD_MANAGER, force=True)
            call_patiently(f"cordon the node {name}", _RIGHTS, apply)

    def lift_own_cordon(self, name: str) -> None:
        """Lift gpuyard's cordon. Server-side apply leaves one that someone else has set since."""
        if (state := self.state(name)).has_own_cordon:
            node = Node(metadata=ObjectMeta(name=name, uid=state.uid))
            apply = partial(self._client.apply, node, field_manager=_FIELD_MANAGER)
            call_patiently(f"uncordon the node {name}", _RIGHTS, apply)

    def delete(self, name: str) -> None:
        def delete() -> None:
            try:
                self._client.delete(Node, name)
            except ApiError as error:
                if error.status.code != _GONE:
                    raise

        call_patiently(f"delete the node {name}", "it needs `delete` on nodes", delete)

    def pods_to_evict(self, name: str) -> list[EvictablePod]:
        """List a node's running pods. As with `kubectl drain`, DaemonSets' and static pods are left out."""

        def list_pods() -> list[Pod]:
            return [*self._client.list(Pod, namespace="*", fields={"spec.nodeName": name})]

        found = []
        for pod in call_patiently(f"list the pods of {name}", _RIGHTS, list_pods):
            meta = pod.metadata or ObjectMeta()
            owners = [each.kind for each in meta.ownerReferences or () if each.controller]
            has_ended = pod.status and pod.status.phase in ("Succeeded", "Failed")
            if not has_ended and not {"DaemonSet", "Node"} & set(owners):
                is_terminating = meta.deletionTimestamp is not None
                is_job = SERVER_LABEL in (meta.labels or {}) and not owners
                found.append(
                    EvictablePod(meta.namespace or "", meta.name or "", bool(owners), is_terminating, is_job)
                )
        return found

    def evict(self, pod: EvictablePod) -> bool:
        """Ask for a pod's eviction. Return False while its disruption budget forbids it."""
        eviction = Pod.Eviction(metadata=ObjectMeta(name=pod.name, namespace=pod.namespace))

        def evict() -> bool:
            try:
                self._client.create(eviction, name=pod.name, namespace=pod.namespace)
            except ApiError as error:
                if error.status.code not in (_GONE, _BUDGET_SPENT):
                    raise
                return error.status.code == _GONE
            return True

        return call_patiently(f"evict {pod}", _RIGHTS, evict)
