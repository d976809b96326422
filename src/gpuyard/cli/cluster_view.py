"""A cluster's plan as it is shown: each host's steps, and then the cluster's own."""

import sys
from collections.abc import Mapping
from contextlib import redirect_stdout
from dataclasses import dataclass

from gpuyard.cli.plan_view import PlannedCluster, PlannedHost, print_plans
from gpuyard.common.host_names import Target
from gpuyard.formation.host import Host
from gpuyard.formation.situation import Situation
from gpuyard.hosts.plan.steps import HostPlan


@dataclass(frozen=True)
class ShownPlan:
    hosts: list[PlannedHost]
    cluster: PlannedCluster

    @property
    def is_empty(self) -> bool:
        return not self.cluster.changes and all(each.plan.is_empty for each in self.hosts)

    def print(self, to_stderr: bool) -> None:
        with redirect_stdout(sys.stderr if to_stderr else sys.stdout):
            print_plans(self.hosts, self.cluster)


def planned_hosts(found: Situation, plans: Mapping[Host, HostPlan]) -> list[PlannedHost]:
    by_target: dict[Target, HostPlan] = {host.transport.target: plan for host, plan in plans.items()}
    by_target |= {target: HostPlan(refusals=[why]) for target, why in found.unread.items()}
    return [
        PlannedHost(target.name, name, by_target[target])
        for name, pool in found.spec.pools.items()
        for target in pool.targets()
    ]
