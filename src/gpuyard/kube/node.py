"""Keeps the labels, conditions, events and start-up taint of an agent's Node. Only changes are written."""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from datetime import UTC, datetime

from lightkube import Client
from lightkube.models.core_v1 import EventSource, NodeCondition, ObjectReference
from lightkube.models.meta_v1 import ObjectMeta
from lightkube.resources.core_v1 import Event, Node
from lightkube.types import PatchType

from gpuyard.common.labels import DNS_NAME
from gpuyard.kube.client import NO_SUCH_NODE, KubeError, explained
from gpuyard.kube.names import is_own_label

_MANAGER = "gpuyard-agent"
_NODE_RIGHTS = "the agent needs `get` and `patch` on nodes"


@dataclass(frozen=True)
class Condition:
    status: str
    reason: str
    message: str


class OwnNode:
    def __init__(self, client: Client, name: str) -> None:
        if not re.fullmatch(DNS_NAME, name):
            raise KubeError(f"'{name}' is not a node's name; {NO_SUCH_NODE}")
        self.name = name
        self._client = client
        self._node = Node()

    def read(self) -> None:
        """Fetch the Node. All other methods work from this copy."""
        with explained(f"label the node {self.name}", _NODE_RIGHTS):
            self._node = self._client.get(Node, self.name)

    @property
    def _metadata(self) -> ObjectMeta:
        return self._node.metadata or ObjectMeta()

    @property
    def uid(self) -> str:
        return self._metadata.uid or ""

    @property
    def labels(self) -> Mapping[str, str]:
        return self._metadata.labels or {}

    def allocatable(self, resource: str) -> bool:
        counts: dict[str, str] = (self._node.status and self._node.status.allocatable) or {}
        return counts.get(resource, "0") != "0"

    def _label_keys(self, are_own: bool) -> set[str]:
        return {
            key.removeprefix("f:")
            for entry in self._metadata.managedFields or ()
            if (entry.manager == _MANAGER and entry.operation == "Apply") == are_own
            for key in (entry.fieldsV1 or {}).get("f:metadata", {}).get("f:labels", {})
        } - {"."}

    def labels_of_others(self, wanted: Mapping[str, str]) -> set[str]:
        """Return the keys, other than gpuyard's own, to which someone else has given another value."""
        alone = self._label_keys(are_own=True) - self._label_keys(are_own=False)
        differing = {key for key, value in wanted.items() if self.labels.get(key, value) != value}
        return {key for key in differing - alone if not is_own_label(key)}

    def set_labels(self, labels: Mapping[str, str]) -> None:
        """Make `labels` the agent's whole set on the node.

        Server-side apply remembers whose each label is: those that the agent set before and leaves
        out now are removed, and those of others stay.
        """
        # gpuyard's own keys go whoever wrote them, as on a node that was restored from a backup.
        stale = set(filter(is_own_label, self.labels)) - labels.keys()
        with explained(f"label the node {self.name}", _NODE_RIGHTS):
            if not labels.items() <= self.labels.items() or self._label_keys(are_own=True) != labels.keys():
                # Without the uid, applying to a node that has just been deleted would create it.
                wanted = Node(metadata=ObjectMeta(name=self.name, uid=self.uid, labels=dict(labels)))
                self._node = self._client.apply(wanted, field_manager=_MANAGER, force=True)
            if stale & self.labels.keys():
                self._patch({"metadata": {"labels": dict.fromkeys(stale)}}, PatchType.MERGE)

    def annotation(self, key: str) -> str | None:
        return (self._metadata.annotations or {}).get(key)

    def annotate(self, key: str, value: str | None) -> None:
        if value != self.annotation(key):
            with explained(f"annotate the node {self.name}", _NODE_RIGHTS):
                self._patch({"metadata": {"annotations": {key: value}}}, PatchType.MERGE)

    def _patch(self, patch: dict[str, object] | list[object], kind: PatchType) -> None:
        self._node = self._client.patch(Node, self.name, patch, patch_type=kind)

    def _stored_condition(self, kind: str) -> NodeCondition | None:
        conditions = (self._node.status and self._node.status.conditions) or ()
        return next((each for each in conditions if each.type == kind), None)

    def condition(self, kind: str) -> Condition | None:
        stored = self._stored_condition(kind)
        return Condition(stored.status, stored.reason or "", stored.message or "") if stored else None

    def set_condition(self, kind: str, wanted: Condition | None) -> None:
        if wanted == self.condition(kind):
            return
        entry = {"type": kind, "$patch": "delete"}
        if wanted:
            now, stored = f"{datetime.now(UTC):%Y-%m-%dT%H:%M:%SZ}", self._stored_condition(kind)
            entry = {"type": kind, **vars(wanted), "lastHeartbeatTime": now}
            if not stored or stored.status != wanted.status:
                entry["lastTransitionTime"] = now
        with explained(f"set the condition {kind}", "the agent needs `patch` on nodes/status"):
            self._client.patch(
                Node.Status, self.name, {"status": {"conditions": [entry]}}, patch_type=PatchType.STRATEGIC
            )

    def send_event(self, is_warning: bool, reason: str, message: str) -> None:
        now = datetime.now(UTC).replace(microsecond=0)
        event = Event(
            metadata=ObjectMeta(generateName="gpuyard-", namespace="default"),
            # The name stands for the uid, as in the kubelet's events; `kubectl describe` looks for that.
            involvedObject=ObjectReference(kind="Node", name=self.name, uid=self.name),
            type="Warning" if is_warning else "Normal",
            reason=reason,
            message=message,
            source=EventSource(component=_MANAGER, host=self.name),
            firstTimestamp=now,
            lastTimestamp=now,
            count=1,
        )
        with explained("record an event", "the agent needs `create` on events in the namespace default"):
            self._client.create(event)

    def _taint_keys(self) -> list[str]:
        return [taint.key for taint in (self._node.spec and self._node.spec.taints) or ()]

    def has_taint(self, key: str) -> bool:
        return key in self._taint_keys()

    def remove_taint(self, key: str) -> None:
        while self.has_taint(key):
            # Others change the list too. The test fails the patch if the taint is no longer in this place.
            path = f"/spec/taints/{self._taint_keys().index(key)}"
            with explained(f"lift the taint {key}", _NODE_RIGHTS):
                self._patch(
                    [{"op": "test", "path": f"{path}/key", "value": key}, {"op": "remove", "path": path}],
                    PatchType.JSON,
                )
