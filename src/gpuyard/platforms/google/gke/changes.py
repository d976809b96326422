"""Planning the changes to a GKE cluster's node pools."""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from functools import partial

from gpuyard.common.errors import RefusedError
from gpuyard.common.json_types import Json
from gpuyard.common.text import listed
from gpuyard.platforms.differences import Difference, differences, refuse_fixed
from gpuyard.platforms.errors import AbsentError, ExistsError, NameTakenError, NoCapacityError
from gpuyard.platforms.google.compute import NO_CAPACITY
from gpuyard.platforms.google.gke import settings
from gpuyard.platforms.google.gke import zones as placement
from gpuyard.platforms.google.gke.cluster import Cluster, trouble_of
from gpuyard.platforms.google.gke.node_pools import creation_order, node_pool
from gpuyard.platforms.google.supply import Supply
from gpuyard.platforms.interface import Busyness, Change, Node, PlanRequest, PlatformPlan
from gpuyard.platforms.members import is_imported, owning_pool
from gpuyard.platforms.pools import describe_machines, node_bounds


def plan(request: PlanRequest) -> PlatformPlan:
    return _Planner(request).plan()


class _Planner:
    def __init__(self, request: PlanRequest) -> None:
        self._request, self._spec = request, request.spec
        self._cluster, self._result = Cluster(request.spec, request.retries), PlatformPlan()
        self._supply = Supply(self._cluster.compute, self._result)

    def plan(self) -> PlatformPlan:
        result, pools = self._result, self._cluster.node_pools()
        self._spec = placement.as_placed(self._spec, pools, result.notes)
        for name in (each for each in creation_order(self._spec) if each in self._request.pools):
            result.nodes[name] = partial(self._all_nodes, name)
            with result.catching_refusal(name):
                result.changes += (
                    self._updates(name, pools[name]) if name in pools else [self._creation(name)]
                )
        self._supply.check()
        for name, pool in pools.items():
            if self._is_own(pool) and name not in self._spec.pools and self._request.consent_to_remove(name):
                result.add(self._deletion(name, pool))
        return result

    def _is_own(self, pool: Json) -> bool:
        return owning_pool(self._spec, pool["name"], pool["config"]["resourceLabels"]) is not None

    def _all_nodes(self, name: str) -> list[Node]:
        return [node for nodes in self._cluster.nodes(name).values() for node in nodes]

    def _drained_together(self, name: str) -> list[Node]:
        """List the machines for an operation in which GKE picks them, and evicts other pods itself."""
        return (
            [replace(node, delete=None) for node in self._all_nodes(name)]
            if self._request.sees_jobs()
            else []
        )

    def _check_zones(self, name: str, zones: list[str]) -> None:
        having = self._supply.zones_with(self._spec.pools[name], zones)
        if lacking := [zone for zone in zones if zone not in having]:
            raise RefusedError(
                f"Google has no such machine type in {listed(lacking, 'or')}; keep only {listed(having)}"
            )

    def _creation(self, name: str) -> Change:
        body, pool = node_pool(self._spec, name), self._spec.pools[name]
        self._check_zones(name, body["locations"])
        for zone in body["locations"]:
            self._supply.need(pool, zone, body["initialNodeCount"])

        title = f"Create the node pool: {describe_machines(pool, body['config']['machineType'])}"
        new = settings.fixed_settings(body) | {"machine": None, "gke.driver": settings.driver_of(body)}
        found = differences({}, new | {"zones": body["locations"]})
        create = partial(self._create, name, placement.Choice(self._request.spec, name))
        return Change(name, title, create, partial(self._cluster.wait, name), differences=found)

    def _create(self, name: str, choice: placement.Choice, is_left_over: bool = False) -> None:
        """Make a pool. GKE fails it as a whole if one zone is empty, so it is then made without that zone."""
        while True:
            if is_left_over:
                self._request.empty(self._all_nodes(name))
                with suppress(AbsentError):
                    self._cluster.operate(name, "delete_node_pool", {})
            try:
                self._cluster.operate(name, "create_node_pool", {"nodePool": choice.node_pool()})
                return
            except ExistsError:
                # An earlier try arrived, and its answer did not.
                if not ((found := self._cluster.find(name)) and self._is_own(found)):
                    raise
                return
            except NoCapacityError as error:
                tried, is_left_over = listed(choice.zones), True
                if not choice.fall_back(str(error)):
                    raise
                self._request.retries.report(
                    f"{name}: too few machines in {tried}; trying {listed(choice.zones)}"
                )

    def _second_try(self, name: str, live: Json) -> Change:
        choice = placement.Choice(self._request.spec, name)
        if not choice.fall_back(trouble_of(live), live["locations"]):
            choice = placement.Choice(self._request.spec, name)
        return Change(
            name,
            "Make the node pool again, since GKE found too few machines for it",
            partial(self._create, name, choice, is_left_over=True),
            partial(self._cluster.wait, name),
            needs=None if self._request.sees_jobs() or not self._all_nodes(name) else "reinstall",
            differences=differences({"zones": live["locations"]}, {"zones": choice.zones}),
        )

    def _deletion(self, name: str, live: Json) -> Change:
        def stop_scaling() -> None:
            # The autoscaler would replace each machine that is deleted.
            if settings.bounds_of(live) and self._request.sees_jobs() and live["status"] == "RUNNING":
                self._cluster.operate(name, "set_node_pool_autoscaling", {"autoscaling": {"enabled": False}})

        def stops(_: Busyness) -> list[Node]:
            return self._all_nodes(name) if self._request.kubeconfig else self._drained_together(name)

        def delete() -> None:
            with suppress(AbsentError):
                self._cluster.operate(name, "delete_node_pool", {})

        return Change(
            name, "Delete the node pool, and its nodes", stop_scaling, delete, needs="prune", stops=stops
        )

    def _updates(self, name: str, live: Json) -> list[Change]:
        if not self._is_own(live):
            raise NameTakenError()
        body, wait = node_pool(self._spec, name), partial(self._cluster.wait, name)
        refuse_fixed(differences(settings.fixed_settings(live), settings.fixed_settings(body)))
        is_empty = live["status"] == "ERROR" and NO_CAPACITY.search(trouble_of(live))
        if is_empty and self._request.spec.pools[name].zones[1:] and not is_imported(self._spec, name):
            return [self._second_try(name, live)]
        if live["status"] not in ("RUNNING", "RUNNING_WITH_ERROR"):
            title = f"Wait for the node pool, which is {live['status']}; then run apply again"
            return [Change(name, title, finish=wait)]
        changes = [*self._settings(name, body, live), *self._resizing(name, body, live)]
        if live["status"] != "RUNNING" and not changes:
            return [Change(name, "See why the node pool has an error", finish=wait)]
        return changes

    def _settings(self, name: str, body: Json, live: Json) -> Iterator[Change]:
        update, config = partial(self._cluster.operate, name, "update_node_pool"), body["config"]
        labels = self._spec.pools[name].labels if is_imported(self._spec, name) else config["labels"]
        if found := differences({"labels": settings.labels_of(live)}, {"labels": labels}):
            yield Change(
                name, "Set its labels", partial(update, {"labels": {"labels": labels}}), differences=found
            )
        old, taints = live["config"]["taints"], config.get("taints", [])
        keys = {each["key"] for each in taints}
        taints = [*taints, *(each for each in old if settings.is_gkes_own(each) and each["key"] not in keys)]
        if found := differences(
            {"taints": settings.taint_texts(old)}, {"taints": settings.taint_texts(taints)}
        ):
            yield Change(
                name, "Set its taints", partial(update, {"taints": {"taints": taints}}), differences=found
            )
        if found := differences(
            {"gke.driver": settings.driver_of(live)}, {"gke.driver": settings.driver_of(body)}
        ):
            yield Change(
                name,
                "Change the driver, for which GKE makes each node anew",
                finish=partial(update, {"accelerators": config["accelerators"]}),
                differences=found,
                stops=lambda _: self._drained_together(name),
            )

    def _resizing(self, name: str, body: Json, live: Json) -> Iterator[Change]:
        pool, zones, sizes = self._spec.pools[name], body["locations"], self._cluster.zone_sizes(live)
        (nodes, most), old_bounds, total = node_bounds(pool), settings.bounds_of(live), sum(sizes.values())
        old_nodes, old_most = old_bounds or (total, total)
        old = {"zones": sorted(sizes), "nodes": old_nodes, "max_nodes": old_bounds and old_most}
        found = differences(
            old, {"zones": sorted(zones), "nodes": nodes, "max_nodes": most if most > nodes else None}
        )
        # A size within the bounds is left to the autoscaler.
        if not found and nodes <= total <= most:
            return
        added, dropped = (
            [each for each in zones if each not in sizes],
            [each for each in sizes if each not in zones],
        )
        if added:
            self._check_zones(name, added)
        # GKE gives a new zone as many nodes as the others have.
        after = {zone: sizes.get(zone, max(sizes.values())) for zone in zones}
        fewest, limit = nodes // len(zones), most // len(zones)
        size = min(max(*after.values(), fewest), limit)
        has_surplus = bool(dropped) or max(after.values()) > limit
        for zone in zones:
            self._supply.need(
                pool, zone, max(after[zone], size if min(after.values()) < fewest else 0) - sizes.get(zone, 0)
            )
        if not old_bounds or nodes <= total <= most:
            found = found or [Difference("nodes", total, nodes)]
        else:
            found.append(Difference("running nodes", total, size * len(zones)))
        operate = partial(self._cluster.operate, name)
        scaling = {"autoscaling": body.get("autoscaling", {"enabled": False})}

        def set_size_if_outside(low: int, high: int) -> None:
            now = self._cluster.zone_sizes(self._cluster.find(name) or live)
            if not all(low <= now.get(zone, 0) <= high for zone in zones):
                operate("set_node_pool_size", {"nodeCount": size})

        def grow() -> None:
            if added:
                operate("update_node_pool", {"locations": [*sizes, *added]})
            if old_bounds or most > nodes:
                operate("set_node_pool_autoscaling", scaling)
            if not has_surplus:
                set_size_if_outside(fewest, limit)

        def surplus(busyness: Busyness) -> list[Node]:
            # A machine that is deleted by itself is not drained by GKE, so that takes a kubeconfig.
            if not self._request.kubeconfig:
                return self._drained_together(name)
            by_zone = self._cluster.nodes(name).items()
            return [
                node
                for zone, members in by_zone
                for node in sorted(members, key=busyness, reverse=True)[size if zone in zones else 0 :]
            ]

        def settle() -> None:
            if dropped:
                operate("update_node_pool", {"locations": zones})
            if has_surplus:
                set_size_if_outside(fewest, limit)
            self._cluster.wait(name)

        is_smaller = has_surplus or nodes < old_nodes or most < old_most
        yield Change(
            name,
            "Resize the node pool",
            grow,
            settle,
            needs="shrink" if is_smaller else None,
            differences=found,
            stops=surplus if has_surplus else None,
            is_move=bool(added and has_surplus and self._request.kubeconfig),
        )
