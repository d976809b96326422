"""The types that pass between the commands and a platform."""

import json
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from itertools import takewhile
from operator import attrgetter
from pathlib import Path
from typing import TYPE_CHECKING, Literal

from gpuyard.common.errors import RefusedError
from gpuyard.common.json_types import Json
from gpuyard.common.text import redacted
from gpuyard.hardware.inventory import Gpu
from gpuyard.platforms.differences import Difference
from gpuyard.platforms.retries import RetryPolicy
from gpuyard.spec.problems import Problem
from gpuyard.spec.schema import ClusterSpec, Pool

if TYPE_CHECKING:
    from gpuyard.platforms.infrastructure import Infrastructure
    from gpuyard.platforms.ssh_key import SshKey

Consent = Literal["shrink", "prune", "reinstall"]
"""The name of the flag that `apply` needs before it makes a destructive change."""

Stage = Literal["infrastructure", "pools", "cluster", "cleanup"]
"""When a change is made. Machines are removed between the last two."""


@dataclass(frozen=True)
class VgpuShare:
    """A card of a scanned host that is assigned to one vGPU type."""

    name: str
    type_id: str
    device_id: str
    addresses: tuple[str, ...]
    """Where the vGPUs are made: the card itself, or one virtual function for each."""
    is_mdev: bool


@dataclass(frozen=True)
class ScannedHost:
    name: str
    pool: str
    gpus: Sequence[Gpu]
    shares: Sequence[VgpuShare] = ()
    has_unused_parents: bool = False
    """Whether it has cards or virtual functions that could make vGPUs and are to make none."""
    is_whole: bool = True
    """False for a capture in text, which may leave out that a card has SR-IOV."""


@dataclass(frozen=True)
class File:
    name: str
    text: str
    is_private: bool = False


def json_file(name: str, value: object) -> File:
    return File(name, json.dumps(value, indent=2) + "\n")


@dataclass
class Rendering:
    files: list[File] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)


@dataclass(frozen=True)
class Node:
    """A machine on which jobs may run."""

    name: str
    aliases: tuple[str, ...] = ()
    """Other names that it may have in Kubernetes and in the queue."""
    delete: Callable[[], Callable[[], object]] | None = None
    """Starts to delete this machine alone, and returns a function that waits until it is gone."""


Busyness = Callable[[Node], int]
"""A sort key that puts first the machines that are best given up."""


@dataclass(frozen=True)
class Change:
    subject: str
    title: str
    start: Callable[[], object] | None = None
    finish: Callable[[], object] | None = None
    """Waits until it is done. All changes start before the first wait, so long installs overlap."""
    details: Sequence[str] = ()
    needs: Consent | None = None
    differences: Sequence[Difference] = ()
    stops: Callable[[Busyness], Sequence[Node]] | None = None
    """Lists the machines whose jobs the change would end. They are drained between `start` and `finish`."""
    is_move: bool = False
    """Whether `start` makes machines that take the place of those that it stops."""
    stage: Stage = "pools"

    @property
    def is_removal(self) -> bool:
        return bool(self.stops or self.needs in ("shrink", "prune"))

    def is_held(self, consents: Collection[Consent]) -> bool:
        return self.needs is not None and self.needs not in consents


def _redacted(value: object) -> object:
    if isinstance(value, dict):
        return {key: _redacted(each) for key, each in value.items()}
    if isinstance(value, list):
        return list(map(_redacted, value))
    return redacted(value) if isinstance(value, str) else value


@dataclass
class PlatformPlan:
    changes: list[Change] = field(default_factory=list)
    refusals: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    is_sequential: bool = False
    """Whether each change has to be finished before the next starts."""
    nodes: dict[str, Callable[[], Sequence[Node]]] = field(default_factory=dict)
    """For each pool, a function that lists the machines that it has by then."""
    after_removals: Callable[[bool], object] | None = None
    """Tells the cluster and the queue that machines have gone. It is told whether all changes were made."""
    is_teardown: bool = False
    is_partial: bool = False
    """Whether it leaves out changes for which machines may have been drained."""

    def sort(self) -> None:
        """Put the changes in the order in which they are made."""
        order = ["infrastructure", "pools", "cluster", "removals", "cleanup"]
        pools = [each for each in self.changes if each.stage == "pools"]
        # In a sequence, a removal that other changes follow keeps its place.
        is_removal = attrgetter("is_removal")
        last = takewhile(is_removal, reversed(pools)) if self.is_sequential else filter(is_removal, pools)
        removals = set(map(id, last))
        self.changes.sort(key=lambda each: order.index("removals" if id(each) in removals else each.stage))

    def add(self, *changes: Change | None) -> None:
        self.changes += filter(None, changes)

    def to_json(self, spec: ClusterSpec) -> Json:
        changes = [
            {
                "subject": each.subject,
                "title": each.title,
                "details": [*map(redacted, each.details)],
                "differences": [
                    {"key": one.key, "old": _redacted(one.old), "new": _redacted(one.new)}
                    for one in each.differences
                ],
                "needs": each.needs,
            }
            for each in self.changes
        ]
        return {
            "platform": spec.platform,
            "changes": changes,
            "refusals": list(map(redacted, self.refusals)),
            "notes": list(map(redacted, self.notes)),
        }

    @contextmanager
    def catching_refusal(self, subject: str) -> Iterator[None]:
        """Record a refusal and go on, so that one pool's problem does not hide those of the others."""
        try:
            yield
        except RefusedError as error:
            self.refusals.append(f"{subject}: {error}")


@dataclass(frozen=True)
class PlanRequest:
    spec: ClusterSpec
    retries: RetryPolicy
    scan_hosts: Callable[[], Sequence[ScannedHost]]
    selected_pools: Collection[str] = ()
    """The pools named with --pool. If it is empty, all pools are planned."""
    kubeconfig: Path | None = None
    sees_jobs: Callable[[], bool] = bool
    """Says whether a queue or a cluster can tell what runs on the machines."""
    empty: Callable[[Sequence[Node]], object] = len
    """Drains machines, and waits until their jobs have ended."""
    is_whole_cluster: bool = False
    """True for `up` and `down`, which deal with the cluster and its queue, and not with the pools alone."""
    ssh_key: "SshKey | None" = None
    """The key that new VMs get, if they are to form a cluster."""

    @property
    def pools(self) -> Mapping[str, Pool]:
        selected = self.selected_pools or self.spec.pools
        return {name: pool for name, pool in self.spec.pools.items() if name in selected}

    def consent_to_remove(self, pool: str) -> Consent | None:
        """Return the flag needed to remove a surplus machine of this pool, or None to leave it alone."""
        if pool in self.pools:
            return "shrink"
        return None if self.selected_pools else "prune"


@dataclass(frozen=True)
class Platform:
    rules: Callable[[ClusterSpec], Iterable[Problem]]
    render: Callable[[ClusterSpec, Sequence[ScannedHost]], Rendering]
    plan: Callable[[PlanRequest], PlatformPlan]
    infrastructure: "Callable[[PlanRequest], Infrastructure]"
