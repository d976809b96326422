"""The agent at work: scan, label, offer, and do it again."""

import logging
import signal
import threading
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from gpuyard.agent.labels import Labels, node_labels
from gpuyard.agent.offers import Offer, offers, withheld_because
from gpuyard.agent.plugin import DevicePlugin
from gpuyard.hardware.inventory import Gpu
from gpuyard.hardware.source import Scan, scan
from gpuyard.kube.client import Cluster
from gpuyard.model.errors import GpuyardError
from gpuyard.model.text import printable

log = logging.getLogger(__name__)

_KUBELET_CHECK_S = 0.5


@dataclass(frozen=True)
class Options:
    node: str
    kubeconfig: Path | None
    kubelet_dir: Path
    snapshot: str | None
    integrated: bool
    interval_s: float


class _Agent:
    def __init__(self, options: Options) -> None:
        self._options = options
        self._cluster = Cluster(options.kubeconfig)
        self._plugins: dict[str, DevicePlugin] = {}
        self._described: Labels | None = None
        self._timestamp = 0
        self._reported: dict[str, str | None] = {}

    def label(self, found: Scan) -> None:
        def labels(timestamp: int) -> Labels:
            return node_labels(found.inventory, self._gpus(found), bool(self._options.snapshot), timestamp)

        # A new time at every scan would make every scan a write to the node.
        if (described := labels(0)) != self._described:
            self._described, self._timestamp = described, int(time.time())
        wanted = labels(self._timestamp)
        self._cluster.set_node_labels(self._options.node, wanted)
        self._report("labels", f"node {self._options.node} has {len(wanted)} labels from gpuyard")

    def offer(self, found: Scan) -> None:
        ready = []
        for gpu in self._gpus(found):
            reason = withheld_because(gpu, found.inventory.device_nodes)
            self._report(
                gpu.id, f"{gpu.label} at {gpu.id} is " + (f"not offered: {reason}" if reason else "offered")
            )
            if not reason:
                ready.append(gpu)
        current = offers(ready, found.inventory.links)
        folder = self._options.kubelet_dir.absolute() / "device-plugins"
        for resource in current.keys() | self._plugins.keys():
            plugin = self._plugins.get(resource) or DevicePlugin(resource, folder, found.dev_folder)
            plugin.update(current.get(resource, Offer()))
            self._plugins[resource] = plugin

    def rescan(self) -> None:
        found = scan(self._options.snapshot)
        self.offer(found)
        self.label(found)

    def keep_registered(self) -> None:
        for resource, plugin in list(self._plugins.items()):
            self.attempt(resource, plugin.keep_registered)

    def stop(self) -> None:
        for plugin in list(self._plugins.values()):
            plugin.stop()

    def attempt(self, topic: str, action: Callable[[], None]) -> None:
        """Once the agent runs, a failure is logged and the action comes round again."""
        try:
            action()
        except GpuyardError as error:
            self._report(topic, str(error))
        else:
            self._report(topic, None)

    def _gpus(self, found: Scan) -> list[Gpu]:
        return [gpu for gpu in found.inventory.gpus if self._options.integrated or not gpu.integrated]

    def _report(self, topic: str, message: str | None) -> None:
        if message and self._reported.get(topic) != message:
            log.info("%s", printable(message))
        self._reported[topic] = message


def run_agent(options: Options, first: Scan) -> None:
    """Runs until SIGINT or SIGTERM. Labels stay afterwards, so that a restart disturbs no pod."""
    agent = _Agent(options)
    agent.label(first)
    agent.offer(first)

    def keep_scanning() -> None:
        while True:
            time.sleep(options.interval_s)
            agent.attempt("scan", agent.rescan)

    # A slow driver or API server must not delay registering with a restarted kubelet.
    scanner = threading.Thread(target=keep_scanning, daemon=True)
    scanner.start()
    received: list[int] = []
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, lambda number, _: received.append(number))
    try:
        while not received:
            if not scanner.is_alive():
                raise GpuyardError("scanning has stopped after the error above; restart the agent")
            agent.keep_registered()
            time.sleep(_KUBELET_CHECK_S)
    finally:
        agent.stop()
