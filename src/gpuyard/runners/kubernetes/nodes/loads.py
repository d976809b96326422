"""`NodeLoads`: the latest report of each node's agent, as an addition to what Kubernetes says of the node."""

import time

from gpuyard.batch.runner import NodeDetails
from gpuyard.common.json_types import Json
from gpuyard.common.sample_times import SAMPLES_IN_A_REPORT
from gpuyard.kube.load_report import QUIET_REPORT_S, LoadReport
from gpuyard.runners.kubernetes.nodes.host import Host


class NodeLoads:
    def __init__(self) -> None:
        self.reports: dict[str, LoadReport] = {}

    def _recent(self, host: Host) -> LoadReport | None:
        if not (report := self.reports.get(host.name)):
            return None
        longest_s = 2 * max(QUIET_REPORT_S, SAMPLES_IN_A_REPORT * report.interval_s)
        return report if time.time() < report.time + longest_s else None

    def load(self, host: Host) -> Json:
        report = self._recent(host)
        return host.load() | (report.host.model_dump() if report else {})

    def details(self, host: Host) -> NodeDetails:
        """The cards that the queue's tasks hold get no load here, since those tasks' records have it."""
        details = host.details()
        if not (report := self._recent(host)):
            return details
        own = {card for grant in host.grants for card in grant.cards}
        by_pod = {pod: iter(samples[-1].gpus) for pod, samples in report.pods.items() if samples}
        for gpu in details["gpus"]:
            if gpu["id"] in report.gpus and gpu["id"] not in own:
                gpu["utilization"], gpu["memory_used_mib"] = report.gpus[gpu["id"]]
            elif use := next(by_pod.get(gpu.get("other_holder") or "", iter(())), None):
                gpu["utilization"], gpu["memory_used_mib"] = use.busy_percent, use.memory_mib
        return details
