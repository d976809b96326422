"""Joins the node's repairer to the cluster: turns come from a Lease, and reports go into an annotation."""

import time
from dataclasses import replace
from typing import Any

from lightkube import Client
from lightkube.resources.coordination_v1 import Lease

from gpuyard.agent.notices import Notices
from gpuyard.agent.offer import Offer
from gpuyard.health.monitor import HealthMonitor
from gpuyard.health.repairs import Event
from gpuyard.kube.client import KubeError, explained
from gpuyard.kube.names import REPAIR_ANNOTATION, TURNS_LEASE, TURNS_NAMESPACE
from gpuyard.repair.messages import Report, Turns
from gpuyard.repair.repairer import Repairer

_RIGHTS = f"the agent needs `list` and `watch` on the Lease {TURNS_LEASE} in {TURNS_NAMESPACE}"
_RETRY_S = 2
_AFTER_A_REFUSAL_S = 60


class NodeRepairs:
    def __init__(self, client: Client, node: str, is_simulated: bool, notices: Notices) -> None:
        self.latest: tuple[Report, list[Event]] | None = None
        """What the cluster is to be told."""
        self._client, self._node, self._notices = client, node, notices
        self._is_simulated = is_simulated
        self._repairer = Repairer(is_simulated)
        self._turns = Turns() if is_simulated else None

    @property
    def is_waiting(self) -> bool:
        return bool(self.latest and self.latest[0].request)

    def watch_turns(self) -> None:
        while True:
            try:
                if not self._is_simulated:
                    self._follow_lease()
                time.sleep(_AFTER_A_REFUSAL_S)
            except KubeError as error:
                self._notices.say("turns", str(error))
                if not error.may_pass:
                    self._turns = Turns()
                time.sleep(_RETRY_S if error.may_pass else _AFTER_A_REFUSAL_S)

    def _follow_lease(self) -> None:
        fields: dict[str, Any] = {"metadata.name": TURNS_LEASE}
        with explained("ask for turns to repair", _RIGHTS):
            self._take(next(iter(self._client.list(Lease, namespace=TURNS_NAMESPACE, fields=fields)), None))
            self._notices.say("turns", None)
            for change, lease in self._client.watch(Lease, namespace=TURNS_NAMESPACE, fields=fields):
                self._take(None if change == "DELETED" else lease)

    def _take(self, lease: Lease | None) -> None:
        annotations = (lease and lease.metadata and lease.metadata.annotations) or {}
        self._turns = Turns.parse(annotations.get(REPAIR_ANNOTATION)) or Turns()

    def update(self, health: HealthMonitor, offer: Offer) -> bool:
        """Return whether there is news for the cluster."""
        if not (turns := self._turns):
            return False
        own = offer.settings.repair
        refusal = f'its agent has repair = "{own}"' if own in ("off", "reset") else None
        given_to = {address: holdings[0].holder for address, holdings in offer.holdings.items()}
        policy = replace(turns.policy, mode=own or turns.policy.mode)
        report = self._repairer.update(health, policy, turns.by_node.get(self._node), given_to, refusal)
        if not report or (self.latest and report == self.latest[0]):
            return False
        self.latest = report, health.record.repairs.events
        return True
