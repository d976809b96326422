"""Publishes the node's GPUs to the API server, in threads so that an outage delays nothing on the node."""

import threading
import time
from collections.abc import Callable

from lightkube import Client

from gpuyard.agent import user_labels
from gpuyard.agent.conditions import conditions, events
from gpuyard.agent.labels import TIMESTAMP, Labels, node_labels
from gpuyard.agent.notices import Notices
from gpuyard.agent.offer import Offer
from gpuyard.agent.repairs import NodeRepairs
from gpuyard.agent.slices import describe
from gpuyard.common import paths
from gpuyard.common.retry import pauses
from gpuyard.common.text import listed, printable
from gpuyard.kube.client import KubeError
from gpuyard.kube.dra import DraApi
from gpuyard.kube.gpu_checks import CHECKED
from gpuyard.kube.load_report import withdraw_report
from gpuyard.kube.names import HEALTHY, LINKED, OFFERED, REPAIR_ANNOTATION, WORKING
from gpuyard.kube.node import Condition, OwnNode
from gpuyard.repair.messages import Report

_SOON_S = 2
_LONGEST_RETRY_S = 10
_FORBIDDEN = 403


class Publisher:
    def __init__(self, client: Client, node: str, is_simulated: bool, notices: Notices) -> None:
        self.node = OwnNode(client, node)
        self.dra = DraApi(client, node)
        self.repairs = NodeRepairs(client, node, is_simulated, notices)
        self.wake = threading.Event()
        self.checked: Condition | None = None
        """The answers to the pods that have asked for a check of their GPUs."""
        self.is_dra_registered = False
        self.is_current = False
        """Whether pods can find the node's GPUs by what has been published."""
        self._is_simulated = is_simulated
        self._notices = notices
        self._announced: dict[str, Condition | None] = {}
        self._mode: str | None = None
        self._uses_dra = threading.Event()

    def run(self, offer: Callable[[], Offer], is_registered: Callable[[], bool]) -> None:
        retry_pauses = None
        while True:
            self.wake.clear()
            current = offer()
            try:
                waits_for_kubelet = self._publish(current, is_registered())
                self._notices.say("api", None)
                retry_pauses = None
                pause = _SOON_S if waits_for_kubelet else 2 * current.settings.interval
            except KubeError as error:
                self._notices.say("api", str(error))
                retry_pauses = retry_pauses or pauses(1, _LONGEST_RETRY_S)
                pause = next(retry_pauses)
            self.wake.wait(pause)

    def watch_slices(self) -> None:
        """Publish again when the node's slices change. A kubelet deletes them when it starts."""
        while self._uses_dra.wait():
            with self._notices.trying("watch"):
                for _ in self.dra.changes():
                    self.wake.set()
            time.sleep(_SOON_S)

    def _publish(self, offer: Offer, is_registered: bool) -> bool:
        """Publish everything, and return whether the start-up taint now waits only for the kubelet."""
        self.node.read()
        self._publish_devices(offer)
        self.label(offer)
        self.is_current = True
        for kind, condition in conditions(offer).items():
            for event in events(kind, self._announced.get(kind, self.node.condition(kind)), condition):
                self._if_allowed(self.node.send_event, event.is_warning, event.reason, event.message)
            self._announced[kind] = condition
            self._if_allowed(self.node.set_condition, kind, condition)
        self._report_repairs()
        self._if_allowed(self.node.set_condition, CHECKED, self.checked)
        while self._notices.unsent:
            self._if_allowed(self.node.send_event, True, "GPUAgent", self._notices.unsent[0])
            self._notices.unsent.popleft()
        taint = offer.settings.startup_taint
        if not self.node.has_taint(taint) or not offer.available:
            return False
        is_counted = offer.settings.mode == "dra" or all(
            self.node.allocatable(each.resource) for each in offer.available
        )
        if is_registered and is_counted:
            self.node.remove_taint(taint)
            self._notices.say("taint", f"lifted the taint {taint}")
        return self.node.has_taint(taint)

    def _report_repairs(self) -> None:
        """The stored report says how many events have been sent, so none is lost over a reboot."""
        if not self.repairs.latest:
            return
        report, repair_events = self.repairs.latest
        stored = Report.parse(self.node.annotation(REPAIR_ANNOTATION)) or Report()
        for event in repair_events:
            if event.number > sum(stored.totals.values()):
                self._if_allowed(self.node.send_event, event.is_warning, event.reason, printable(event.text))
        self.node.annotate(REPAIR_ANNOTATION, report.model_dump_json())

    def _if_allowed(self, action: Callable[..., None], *arguments: object) -> None:
        """Call the action, and only log a refusal: the device plugin needs no right but to label."""
        try:
            action(*arguments)
        except KubeError as error:
            if error.status != _FORBIDDEN:
                raise
            rights = str(error).rpartition("; ")[2]
            self._notices.say(rights, f"not reported to the cluster: {rights}")

    def _publish_devices(self, offer: Offer) -> None:
        mode = offer.settings.mode
        if mode == "dra":
            if self._mode != mode:
                self.dra.offer_device_class()
            # A pod that comes before the kubelet knows the driver is tried again only after a minute.
            devices = describe(offer.available, offer.reading.scan.inventory)
            self.dra.publish(devices, self.node.uid, may_add=self.is_dra_registered)
            self._uses_dra.set()
        elif self._mode != mode:
            self._uses_dra.clear()
            self.dra.withdraw()
        self._mode = mode

    def label(self, offer: Offer) -> None:
        settings, inventory = offer.settings, offer.reading.scan.inventory
        gpus = [gpu for gpu in inventory.gpus if settings.integrated or not gpu.integrated]
        from_files, problems = user_labels.from_files(paths.on_host(settings.features_dir))
        self._notices.warn_of_all("features", problems)
        own = node_labels(inventory, gpus, settings, self._is_simulated)
        wanted = self._stamped(from_files | user_labels.by_rules(settings.labels, gpus) | own)
        theirs = self.node.labels_of_others(wanted)
        kept = sorted(theirs - {TIMESTAMP})
        remedy = "delete such a label to have gpuyard keep it"
        self._notices.warn(
            "their labels", f"left as someone else set them: {listed(kept)}; {remedy}" if kept else None
        )
        self.node.set_labels({key: value for key, value in wanted.items() if key not in theirs})
        self._notices.say(
            "labels", f"node {self.node.name} has {len(wanted) - len(theirs)} labels from gpuyard"
        )

    def _stamped(self, labels: Labels) -> Labels:
        """Keep GFD's timestamp while no other label changes, or every round would be a write."""
        if TIMESTAMP not in labels:
            return labels
        stored, theirs = self.node.labels, self.node.labels_of_others(labels)
        is_same = all(
            stored.get(key) == value for key, value in labels.items() if key not in {*theirs, TIMESTAMP}
        )
        return labels | {TIMESTAMP: stored[TIMESTAMP]} if is_same and TIMESTAMP in stored else labels


def withdraw(client: Client, name: str) -> None:
    """Remove the labels, conditions, report and slices that the agent has published for a node."""
    node = OwnNode(client, name)
    node.read()
    node.set_labels({})
    node.annotate(REPAIR_ANNOTATION, None)
    for kind in (HEALTHY, WORKING, LINKED, OFFERED, CHECKED):
        node.set_condition(kind, None)
    DraApi(client, name).withdraw()
    withdraw_report(client, name)
