"""A host of the spec, with all that was read from it."""

from collections.abc import Sequence
from contextlib import closing
from dataclasses import dataclass
from typing import Literal, cast

from gpuyard.common import paths
from gpuyard.common.errors import GpuyardError
from gpuyard.common.host_names import Target
from gpuyard.common.parallel import in_parallel
from gpuyard.common.versions import parse_version
from gpuyard.formation.machine import Machine, read_machine
from gpuyard.formation.roster import Roster, read_roster
from gpuyard.hosts.plan.context import PoolContext
from gpuyard.hosts.survey.collect import connect, survey_hosts
from gpuyard.hosts.survey.facts import Facts
from gpuyard.hosts.survey.reading import survey_host
from gpuyard.remote.transport import Transport
from gpuyard.spec.schema import Ssh

Membership = Literal["control-plane", "worker", "joining", "foreign", ""]
"""As scripts/membership.sh prints it."""

_STEP_WAIT_S = 2 * 3600


def membership(facts: Facts) -> Membership:
    found = facts.output("membership") or ("foreign" if facts.kubelet else "")
    return cast(Membership, found)


def is_joined(facts: Facts) -> bool:
    """Whether gpuyard has made it a node."""
    return membership(facts) in ("control-plane", "worker")


def installed_version(facts: Facts, program: str) -> str | None:
    """Return the release of kubeadm, kubelet or kube-apiserver on the host."""
    versions = (parse_version(row[-1]) for row in facts.rows("kubernetes") if row[0] == program)
    return ".".join(map(str, next(versions, ()))) or None


@dataclass(eq=False)
class Host:
    context: PoolContext
    transport: Transport
    facts: Facts
    """From the latest survey. Each phase of forming replaces them."""
    machine: Machine
    roster: Roster | None
    network_name: str | None
    """How this machine's ssh calls it."""

    @property
    def name(self) -> str:
        return self.transport.target.name

    @property
    def node(self) -> str:
        return (self.facts.node_names or [""])[0]

    @property
    def is_for_cluster(self) -> bool:
        return self.context.pool.use == "containers"


@dataclass(frozen=True)
class Surveyed:
    hosts: list[Host]
    unread: dict[Target, str]
    """Why each of the other hosts could not be read."""


def survey_members(
    members: Sequence[tuple[Target, PoolContext]], ssh: Ssh, parallel: int, waits: bool
) -> Surveyed:
    """Read the hosts. `waits` first lets a step end that a killed gpuyard has left running."""
    contexts = {connect(target, ssh): context for target, context in members}
    configs = {transport: context.pool.runtime.config for transport, context in contexts.items()}
    surveys = dict(zip(configs, survey_hosts(configs, parallel), strict=True))

    def read(transport: Transport) -> Host | GpuyardError:
        if isinstance(survey := surveys[transport], GpuyardError):
            return survey
        try:
            with closing(transport):
                facts = Facts(survey)
                if waits and facts.output("busy"):
                    transport.run(f"flock {paths.STATE}/lock true", _STEP_WAIT_S)
                    facts = Facts(survey_host(transport, configs[transport]))
                machine, name = read_machine(transport.run), transport.network_name()
            return Host(contexts[transport], transport, facts, machine, read_roster(facts), name)
        except GpuyardError as error:
            return error

    results = dict(zip(configs, in_parallel(read, configs, parallel), strict=True))
    return Surveyed(
        [each for each in results.values() if isinstance(each, Host)],
        {transport.target: str(each) for transport, each in results.items() if not isinstance(each, Host)},
    )
