"""Planning the changes to a TKE cluster's machines."""

from collections import Counter
from collections.abc import Iterator
from functools import partial

from gpuyard.common.errors import NotFoundError, RefusedError
from gpuyard.common.json_types import Json
from gpuyard.common.text import listed, nearest
from gpuyard.platforms.capacity import quota_refusals
from gpuyard.platforms.errors import NoAnswerError, ServiceError
from gpuyard.platforms.interface import PlanRequest, PlatformPlan
from gpuyard.platforms.pools import required
from gpuyard.platforms.tke import requests
from gpuyard.platforms.tke.drivers import default_driver_rules, gpu_args, why_not_offered
from gpuyard.platforms.tke.instances import Instances
from gpuyard.platforms.tke.node_pools import NodePools
from gpuyard.platforms.tke.rules import kubernetes_problem
from gpuyard.platforms.tke.service import Service
from gpuyard.spec.schema import ClusterSpec, Pool


def plan(request: PlanRequest) -> PlatformPlan:
    spec, tke = request.spec, required(request.spec.tke)
    service = Service(tke, request.retries)
    if not (cluster := service.cluster()):
        raise NotFoundError(f"{tke.region} has no cluster {tke.cluster}; check both under [tke]")
    if cluster["ClusterVersion"] and (problem := kubernetes_problem(cluster["ClusterVersion"])):
        return PlatformPlan(refusals=[problem])
    result, node_pools, instances = PlatformPlan(), NodePools(request, service), Instances(request, service)
    kept = [
        name for name, pool in spec.pools.items() if pool.tke.mode == "node-pool" and not pool.tke.existing
    ]
    growth = []
    for name, pool in request.pools.items():
        maker = node_pools if name in kept else instances
        result.nodes[name] = partial(maker.nodes, name)
        with result.catching_refusal(name):
            if pool.tke.existing:
                types = instances.add_existing(name, result)
            else:
                changes = (
                    [node_pools.change(name)] if name in kept else list(instances.new_machine_changes(name))
                )
                result.add(*changes)
                growth.append((pool, maker.growth(name)))
                types = [requests.instance_type(pool)] if any(each and each.start for each in changes) else []
            if types and pool.gpu:
                result.notes += (f"{name}: {note}" for note in _check_driver(service, cluster, pool, types))
    _check_quota(spec, service, [each for each in growth if each[1]], result)
    result.add(*node_pools.removals(kept), *instances.removals())
    return result


def _check_quota(
    spec: ClusterSpec, service: Service, growth: list[tuple[Pool, int]], result: PlatformPlan
) -> None:
    """Check the number of instances that each zone allows. A pool can use any of its zones."""
    if not growth:
        return
    try:
        quotas = service.call("DescribeAccountQuota")["AccountQuotaOverview"]["AccountQuota"]
    except NoAnswerError:
        raise
    except ServiceError as error:
        result.notes.append(f"the quota was not checked: {error}")
        return
    needed, left = Counter[str](), {}
    for pool, count in growth:
        rows = quotas.get("SpotPaidQuotaSet" if pool.spot else "PostPaidQuotaSet") or ()
        remaining, zones = (
            {each["Zone"]: each["RemainingQuota"] for each in rows},
            requests.subnets_of(spec, pool),
        )
        quota = f"{'spot' if pool.spot else 'pay-as-you-go'} instances in {listed(sorted(zones))}"
        needed[quota] += count
        if zones.keys() <= remaining.keys():
            left[quota] = sum(remaining[zone] for zone in zones)
    result.refusals += quota_refusals(needed, left)


def _check_driver(service: Service, cluster: Json, pool: Pool, types: list[str]) -> Iterator[str]:
    """Refuse a driver that TKE does not offer for these machine types, and yield notes."""
    system = cluster["ClusterOs"]
    if pool.image:
        images = service.call("DescribeOSImages").get("OSImageSeriesSet") or ()
        names = {key: each["OsName"] for each in images for key in (each["OsName"], each["ImageId"])}
        if pool.image not in names and not pool.image.startswith("img-"):
            raise RefusedError(
                f"TKE has no system {pool.image}", nearest(pool.image, names.values(), cutoff=0)
            )
        system = names.get(pool.image, pool.image)
    for problem in default_driver_rules(pool, system):
        if not problem.is_warning:
            raise RefusedError(problem.message)
        yield problem.message
    if gpu_args(pool) and system.startswith("img-"):
        yield f"{system} is not one of TKE's images, so the driver was not checked against what TKE offers"
    elif pool.driver.version:
        for machine in types:
            offers = (
                service.call("DescribeGPUInfo", InstanceType=machine, OsName=system).get("GPUParams") or ()
            )
            if reason := why_not_offered(pool, offers):
                raise RefusedError(f"for {machine} with {system}, {reason}")
