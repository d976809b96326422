"""Falling back on fewer of a pool's zones, when one of them has no machines for its first nodes."""

from collections.abc import Mapping, Sequence

from gpuyard.common.json_types import Json
from gpuyard.common.text import listed
from gpuyard.platforms.google.gke.node_pools import node_pool
from gpuyard.platforms.pools import digest, node_bounds
from gpuyard.spec.schema import ClusterSpec, Pool

# A pool that fell back notes the zones that it was to have, so that its own are not taken for drift.
_WANTED_TAG = "gpuyard-wanted-zones"


def _with_zones(spec: ClusterSpec, name: str, zones: Sequence[str]) -> ClusterSpec:
    pool = spec.pools[name].model_copy(update={"zones": list(zones)})
    return spec.model_copy(update={"pools": spec.pools | {name: pool}})


def _divides(pool: Pool, zones: int) -> bool:
    return not any(count % zones for count in node_bounds(pool))


class Choice:
    """The zones in which to try a pool next."""

    def __init__(self, spec: ClusterSpec, name: str) -> None:
        self._spec, self._name, self._pool = spec, name, spec.pools[name]
        self.zones = self._left = self._pool.zones

    def node_pool(self) -> Json:
        body = node_pool(_with_zones(self._spec, self._name, self.zones), self._name)
        if self.zones != self._pool.zones:
            body["config"]["resourceLabels"][_WANTED_TAG] = digest(sorted(self._pool.zones))
        return body

    def fall_back(self, reason: str, tried: Sequence[str] = ()) -> bool:
        """Give up the zones that GKE's message blames, and return whether any are left."""
        tried = tried or self.zones
        blamed = [zone for zone in tried if zone in reason or not tried[1:]]
        self._left = [zone for zone in self._left if zone not in blamed]
        # If it blames none, only trying them singly tells which it was.
        sizes = range(len(self._left) if blamed else min(len(self._left), 1), 0, -1)
        self.zones = self._left[: next((size for size in sizes if _divides(self._pool, size)), 0)]
        return bool(self.zones)


def as_placed(spec: ClusterSpec, live_pools: Mapping[str, Json], notes: list[str]) -> ClusterSpec:
    """Narrow each pool that fell back to the zones that it got, for as long as the spec keeps its zones."""
    for name, pool in spec.pools.items():
        live = live_pools.get(name)
        if not live or live["config"]["resourceLabels"].get(_WANTED_TAG) != digest(sorted(pool.zones)):
            continue
        if set(zones := live["locations"]) < set(pool.zones) and _divides(pool, len(zones)):
            notes.append(f"{name} is only in {listed(zones)}, since its other zones had too few machines")
            spec = _with_zones(spec, name, zones)
    return spec
