"""The spec rules of YAOOK/K8s, which would silently skip such mistakes, and of Nova."""

from collections.abc import Iterator
from functools import partial

from gpuyard.catalog.vgpu import parse_type, short_type_name
from gpuyard.common.errors import GpuyardError
from gpuyard.common.text import listed, nearest
from gpuyard.platforms import pools, shared_rules
from gpuyard.platforms.shared_rules import unused_keys
from gpuyard.platforms.yaook import releases
from gpuyard.platforms.yaook.guests import branch_in
from gpuyard.platforms.yaook.nova import read_deployment
from gpuyard.platforms.yaook.offers import Offers
from gpuyard.platforms.yaook.settings import host_uses, manager_urls, read_settings, wanted_settings
from gpuyard.spec.problems import Problem, refusal
from gpuyard.spec.rules import installer_name, installer_rules
from gpuyard.spec.schema import ClusterSpec, Pool
from gpuyard.spec.yaook import Guest

_SIZES = ("cpus", "memory_gb", "disk_gb")


def _version(spec: ClusterSpec) -> int | None:
    try:
        return releases.nova_version(spec.yaook.release or "")
    except GpuyardError:
        return None


def rules(spec: ClusterSpec) -> Iterator[Problem]:
    yaook, uses = spec.yaook, host_uses(spec)
    yield from shared_rules.for_each_pool(spec, partial(_pool_rules, spec))
    if yaook.release:
        yield from refusal(("yaook", "release"), releases.nova_version, yaook.release)
    elif uses - {"containers"}:
        yield Problem(("yaook", "release"), "is missing; the names of Nova's options depend on it")
    if yaook.default_vgpu_type and not parse_type(yaook.default_vgpu_type):
        yield Problem(("yaook", "default_vgpu_type"), "must be a vGPU type, such as T4-8Q")
    if yaook.nova:
        yield from _deployment_rules(spec, yaook.nova)
    if len(uses) > 1 and (yaook.config or "containers" in uses):
        name = next(name for name, pool in reversed(spec.pools.items()) if pool.hosts)
        message = f"YAOOK/K8s treats all GPU hosts alike, so {listed(sorted(uses))} can't go together"
        yield Problem(("pools", name, "use"), message)
    if manager_urls(spec)[1:]:
        name = next(name for name, pool in reversed(spec.pools.items()) if pool.vgpu.manager_url)
        yield Problem(
            ("pools", name, "vgpu", "manager_url"), "YAOOK/K8s installs one manager; make the pools agree"
        )
    settings = wanted_settings(spec)
    if yaook.config:
        if problems := refusal(("yaook", "config"), read_settings, yaook.config):
            yield from problems
        else:
            settings = read_settings(yaook.config) | settings
            if "vgpu" in uses and not all(
                settings.get(f"nvidia.vgpu.{key}") for key in ("driver_blob_url", "manager_filename")
            ):
                yield Problem(
                    ("yaook", "config"), "names no vGPU manager; set vgpu.manager_url in the hosts' pool"
                )
    if yaook.guest:
        yield from _guest_rules(yaook.guest, str(settings.get("nvidia.vgpu.manager_filename", "")))


def _deployment_rules(spec: ClusterSpec, path: str) -> Iterator[Problem]:
    if problems := refusal(("yaook", "nova"), read_deployment, path):
        yield from problems
        return
    target = str(read_deployment(path)["spec"].get("targetRelease", ""))
    if (version := _version(spec)) and target and target.lower() != releases.release_name(version):
        yield Problem(("yaook", "release"), f"differs from the targetRelease in {path}", f'"{target}"')


def _guest_rules(guest: Guest, manager: str) -> Iterator[Problem]:
    path = ("yaook", "guest", "driver_url")
    for problem in installer_rules(
        "guest", "driver_url", guest.driver_url, "driver_sha256", guest.driver_sha256, True
    ):
        yield Problem(("yaook", *problem.path), problem.message)
    yield from shared_rules.stored_url_rules(path, guest.driver_url)
    own, hosts = branch_in(guest.driver_url), branch_in(manager)
    if "vgpu" in (name := installer_name(guest.driver_url).lower()) and "grid" not in name:
        yield Problem(path, "is the hosts' manager; the guests' driver has grid in its name")
    elif own and hosts and own != hosts:
        message = f"is R{own}, and the manager is R{hosts}; take both from one vGPU release"
        # NVIDIA lets some older guest drivers work, and never a newer one.
        yield Problem(path, message, is_warning=own < hosts)
    yield from shared_rules.licence_rules(("yaook", "guest", "licence_token"), guest.licence_token)


def _pool_rules(spec: ClusterSpec, _: str, pool: Pool) -> Iterator[Problem]:
    return _host_rules(spec, pool) if pool.hosts else _vm_rules(spec, pool)


def _host_rules(spec: ClusterSpec, pool: Pool) -> Iterator[Problem]:
    keys = sorted(pool.model_fields_set & {"machine", "image", "zones", "labels", "taints", *_SIZES})
    yield from unused_keys([(key,) for key in keys], "is for a pool of VMs, and this one lists hosts")
    kind, url = pools.gpu_kind(pool), pool.vgpu.manager_url
    if pool.use == "containers" and kind and kind.vendor != "nvidia":
        yield Problem(("gpu",), "YAOOK/K8s sets up only NVIDIA's cards for containers")
    if pool.use != "vgpu":
        return
    yield from shared_rules.stored_url_rules(("vgpu", "manager_url"), url)
    if url and not url.endswith(".deb"):
        yield Problem(("vgpu", "manager_url"), "must name a .deb file, since YAOOK/K8s installs it with apt")
    if not pool.vgpu.types:
        yield Problem(
            ("vgpu", "types"), 'is missing; Nova must be told which to make, such as { "T4-8Q" = 0 }'
        )
    elif len(pool.vgpu.types) > 1 and (_version(spec) or releases.SEVERAL_TYPES) < releases.SEVERAL_TYPES:
        yield Problem(("vgpu", "types"), "before Ussuri, Nova makes one type on a host; keep one")


def _vm_rules(spec: ClusterSpec, pool: Pool) -> Iterator[Problem]:
    keys = sorted(pool.vgpu.model_fields_set - {"types"})
    yield from unused_keys(
        [("vgpu", key) for key in keys], "is for a pool that lists hosts, and this one is of VMs"
    )
    if not pool.image:
        yield Problem(("image",), "is missing; the VMs need one")
    if pool.gpu and pool.use == "containers":
        yield Problem(
            ("use",),
            'a VM gets its GPUs by "vgpu" or "passthrough"; YAOOK/K8s\'s own nodes are listed as hosts',
        )
    if pool.use == "vgpu" and not spec.yaook.guest:
        yield Problem(
            ("use",),
            "without [yaook.guest], the image must have the guest driver and a licence",
            is_warning=True,
        )
    if pool.machine:
        keys = sorted(pool.model_fields_set & set(_SIZES))
        yield from unused_keys([(key,) for key in keys], "can't go with machine, which names a flavor")
    elif not pool.gpu:
        yield Problem(("machine",), "is missing; a pool without GPUs needs its flavor")
    elif pool.use != "containers" and pool.use not in host_uses(spec):
        yield Problem(
            ("machine",), f'is missing; name a flavor, or list the hosts in a pool with use = "{pool.use}"'
        )
    elif pool.use == "vgpu":
        yield from shared_rules.one_vgpu_type_rules(pool)
        offered = Offers(spec, ()).types
        for name, count in pool.vgpu.types.items():
            if short_type_name(name) not in offered:
                yield Problem(
                    ("vgpu", "types", name), "no pool of hosts has this type", nearest(name, offered)
                )
            elif count > 1 and (_version(spec) or releases.SEVERAL_VGPUS) < releases.SEVERAL_VGPUS:
                yield Problem(("vgpu", "types", name), "before 2026.1, Nova gives a VM one vGPU", "1")
