"""Planning the changes to a TKGI cluster."""

import json
from collections.abc import Iterator
from dataclasses import replace
from functools import partial

from gpuyard.catalog.files import data_table
from gpuyard.common.errors import RefusedError
from gpuyard.common.retry import Retrier
from gpuyard.common.text import counted, listed
from gpuyard.common.versions import parse_version
from gpuyard.platforms.differences import Difference, refuse_fixed
from gpuyard.platforms.errors import NoAnswerError, ServiceError
from gpuyard.platforms.idempotency import LAG_S, forget, last_sent, record_sent
from gpuyard.platforms.interface import Change, Consent, PlanRequest, PlatformPlan
from gpuyard.platforms.pools import digest, required, total_nodes
from gpuyard.platforms.tkgi import commands
from gpuyard.platforms.tkgi.cards import gpu_pools
from gpuyard.platforms.tkgi.charts import release_of
from gpuyard.platforms.tkgi.comparison import check_is_own, compare, record_subject
from gpuyard.platforms.tkgi.documents import compute_profile, group_name, has_profile, vm_extension
from gpuyard.platforms.tkgi.helm import chart_change
from gpuyard.platforms.tkgi.programs import (
    Cluster,
    profile_names,
    profile_sizes,
    read_cluster,
    run,
    workers_of,
)
from gpuyard.platforms.tkgi.render import card_totals
from gpuyard.platforms.tkgi.tags import PREFIX
from gpuyard.spec.schema import ClusterSpec

_START_S = 30


def plan(request: PlanRequest) -> PlatformPlan:
    spec, retries = request.spec, request.retries
    if request.selected_pools:
        raise RefusedError("TKGI changes a cluster as a whole; leave out --pool")
    cluster = retries.call(partial(read_cluster, spec.name))
    result = PlatformPlan(notes=list(card_totals(spec)), is_sequential=True)
    try:
        _check_cluster(spec, cluster)
        result.add(_cluster_change(request, cluster))
        result.nodes = {
            name: partial(workers_of, request, [name]) for name in spec.pools if cluster and cluster.profile
        }
    except RefusedError as error:
        result.refusals.append(str(error))
        return result
    if release := release_of(spec):
        is_up = bool(cluster and (cluster.action, cluster.state) != ("CREATE", "in progress"))
        with result.catching_refusal(release.name):
            result.add(chart_change(request, release, is_up))
    if not cluster:
        result.notes.append("the cards must be ready in vSphere first; `gpuyard render` writes the checklist")
    return result


def _check_cluster(spec: ClusterSpec, cluster: Cluster | None) -> None:
    tkgi, least = required(spec.tkgi), data_table("platforms.toml")["tkgi"]["least"]["version"]
    version = parse_version(cluster.version if cluster else run(["tkgi", "--version"]))
    if version and version < parse_version(least):
        who = "the cluster" if cluster else "the tkgi command"
        raise RefusedError(
            f"{who} is at TKGI {'.'.join(map(str, version))}, and GPUs need {least}; upgrade it"
        )
    if not cluster:
        return
    old = {"hostname": cluster.hostname, "plan": cluster.plan, "network_profile": cluster.network_profile}
    found = [
        Difference(f"tkgi.{key}", value, new)
        for key, value in old.items()
        if (new := getattr(tkgi, key)) and new.lower() != value.lower()
    ]
    refuse_fixed(found, "write the cluster's in the spec, or choose another name")
    check_is_own(spec, cluster)
    if cluster.action == "DELETE" or (cluster.state == "failed" and cluster.action != "UPDATE"):
        is_new = cluster.action == "CREATE"
        remedy = "see why, then `tkgi delete-cluster` it" if is_new else "settle that with tkgi"
        raise RefusedError(f"its last {cluster.action} is {cluster.state}: {cluster.description}; {remedy}")


def _cluster_change(request: PlanRequest, cluster: Cluster | None) -> Change | None:
    spec = request.spec
    wait, details = partial(_wait, request), list(_details(spec))
    if not cluster:
        title = f"Create the cluster, with {counted(total_nodes(spec), 'worker')}"
        return Change(spec.name, title, partial(_create, request), wait, details)
    if cluster.state not in ("succeeded", "failed"):
        return Change(spec.name, f"Wait for the {cluster.action} that is {cluster.state}", finish=wait)
    if cluster.state == "failed":
        _refuse_rollback(spec, cluster)
    sizes = request.retries.call(partial(profile_sizes, cluster.profile)) if cluster.profile else {}
    found = compare(spec, cluster, sizes)
    if not found.differences and cluster.state != "failed" and bool(cluster.profile) == has_profile(spec):
        return None
    needs, reason = _consent(spec, cluster, sizes)

    def update() -> None:
        _update(request, cluster, list(sizes))
        wait()

    change = Change(
        spec.name, "Update the cluster", update, None, [reason] if reason else [], needs, found.differences
    )
    if not found.stopped:
        return change
    return replace(
        change,
        start=None,
        finish=update,
        details=[*change.details, "workers whose settings change are made anew"],
        stops=lambda _: workers_of(request, found.stopped),
    )


def _details(spec: ClusterSpec) -> Iterator[str]:
    cards = gpu_pools(spec)
    for name, pool in spec.pools.items():
        each = cards.get(name)
        gpus = f" with {each.count} x {each.vsphere_type if each.vgpu_type else each.ids}" if each else ""
        yield f"{name}: {counted(pool.nodes or 0, 'worker')}{gpus}"
    if has_profile(spec):
        yield f"the compute profile is {compute_profile(spec)['name']}"


def _refuse_rollback(spec: ClusterSpec, cluster: Cluster) -> None:
    """Refuse other pool names than those of the update that failed: TKGI would delete the workers."""
    if not (cluster.profile or has_profile(spec)):
        return
    failure = f"its last update failed ({cluster.description}), and going back would delete its workers"
    if not ((sent := last_sent(record_subject(spec))) and sent.pools):
        raise RefusedError(f"{failure}; it was not sent from this machine, so repeat it there")
    if set(sent.pools) != set(spec.pools):
        raise RefusedError(f"{failure}; fix the spec, keeping exactly the pools {listed(sent.pools)}")


def _consent(
    spec: ClusterSpec, cluster: Cluster, sizes: dict[str, int | None]
) -> tuple[Consent | None, str | None]:
    """Return the flag that the update needs, if any, and the reason for it."""
    if not has_profile(spec):
        if cluster.profile:
            raise RefusedError(
                "TKGI can't take a cluster's profile away; set compute_profile = true under [tkgi]"
            )
        return ("shrink", "it loses workers") if total_nodes(spec) < cluster.workers else (None, None)
    if not cluster.profile:
        return "prune", "it has no compute profile yet, so the pools replace the workers that it has"
    removed, added = set(sizes) - set(spec.pools), set(spec.pools) - set(sizes)
    if removed and added:
        raise RefusedError(
            f"TKGI can't rename a pool, or add {listed(sorted(added))} and delete {listed(sorted(removed))} "
            "at once; apply one, then the other"
        )
    # TKGI tells only the total, so workers beyond the profile's could be in any pool.
    unplaced = max(cluster.workers - sum(size or 0 for size in sizes.values()), 0)
    kept = {name: size or 0 for name, size in sizes.items() if name in spec.pools}
    smaller = [name for name, size in kept.items() if (spec.pools[name].nodes or 0) < size + unplaced]
    losses = f"{listed(smaller)} {'may lose' if unplaced else 'will lose'} workers" if smaller else None
    if removed and smaller:
        raise RefusedError(
            f"{listed(sorted(removed))} would be deleted, and {losses}; apply one, then the other"
        )
    if removed:
        return "prune", f"{listed(sorted(removed))} will be deleted"
    return ("shrink" if smaller else None), losses


def _ensure_profile(request: PlanRequest) -> None:
    if not has_profile(request.spec):
        return
    profile = compute_profile(request.spec)

    def create_if_missing() -> None:
        if profile["name"] not in profile_names():
            run(commands.CREATE_PROFILE, {commands.PROFILE_FILE: json.dumps(profile)})

    request.retries.call(create_if_missing)


def _create(request: PlanRequest) -> None:
    spec = request.spec
    _ensure_profile(request)
    files = {commands.EXTENSION_FILE: json.dumps(vm_extension(spec))}

    def create_if_missing() -> None:
        if not read_cluster(spec.name):
            run(["tkgi", *commands.create_cluster(spec), "--non-interactive"], files)

    request.retries.call(create_if_missing)


def _update(request: PlanRequest, before: Cluster, old_pools: list[str]) -> None:
    spec, retries = request.spec, request.retries
    _ensure_profile(request)
    extension = vm_extension(spec)
    # A group that is left out keeps the extension that it had; an empty one loses it.
    named = {group["name"] for group in extension["instance_groups"]}
    staying = (group_name(spec, name) for name in spec.pools if name in old_pools or not has_profile(spec))
    extension["instance_groups"] += [
        {"name": name, "vm_extension": {}} for name in staying if name not in named
    ]
    files = {commands.EXTENSION_FILE: json.dumps(extension)}

    def has_begun() -> bool:
        return retries.call(partial(read_cluster, spec.name)) != before

    # The record keeps the pools' names until their update is known to have succeeded.
    earlier = last_sent(record_subject(spec))
    record_sent(record_subject(spec), "", tuple(spec.pools))
    try:
        run(["tkgi", *commands.update_cluster(spec, before.tags), "--non-interactive"], files)
    except NoAnswerError:
        if not Retrier(LAG_S).until(has_begun):
            raise
    except ServiceError:
        record_sent(record_subject(spec), *((earlier.token, earlier.pools) if earlier else ("",)))
        raise
    else:
        # Until the update shows, the previous action's result could be mistaken for its own.
        Retrier(_START_S).until(has_begun)
    record_sent(record_subject(spec), digest(vm_extension(spec)), tuple(spec.pools))


def _wait(request: PlanRequest) -> None:
    spec = request.spec

    def progress() -> str | None:
        if not (cluster := read_cluster(spec.name)):
            raise ServiceError("TKGI no longer has the cluster; run apply again")
        if cluster.state == "failed":
            message = f"{cluster.action} failed: {cluster.description}"
            if cluster.action == "UPDATE":
                message += (
                    "; nothing is rolled back: fix the cause, keep the pools' names, and run apply again"
                )
            raise ServiceError(message)
        if cluster.state != "succeeded":
            return cluster.description or cluster.state
        # The tags now say all that the record did.
        if any(key.startswith(PREFIX) for key in cluster.tags):
            forget(record_subject(spec))
        profile = compute_profile(spec)["name"] if has_profile(spec) else ""
        if (cluster.profile, cluster.workers) != (profile, total_nodes(spec)):
            raise ServiceError(
                f"its {cluster.action} ended, and it still differs from the spec; run apply again"
            )
        request.retries.report(f"{spec.name}: {cluster.hostname} must lead to {cluster.addresses}")
        return None

    request.retries.wait(spec.name, progress)
