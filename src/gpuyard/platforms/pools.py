"""The facts that every platform derives from a pool of the spec."""

import hashlib
import json
import re
from dataclasses import replace
from pathlib import Path
from typing import TypeVar

from gpuyard.catalog.kinds import Kind, find_kind
from gpuyard.catalog.machines import Cloud, Machine, gpu_machines
from gpuyard.common.errors import GpuyardError, RefusedError
from gpuyard.common.files import read_text
from gpuyard.common.labels import POOL_GPU_LABEL, POOL_LABEL
from gpuyard.kube.names import label_value
from gpuyard.solvers.mig import parse_mix
from gpuyard.spec.nodes import Taint, parse_taint
from gpuyard.spec.schema import ClusterSpec, Pool

T = TypeVar("T")

SPEC_TAG = "gpuyard-spec"
POOL_TAG = "gpuyard-pool"
GOOGLE_GPU_FAMILY = re.compile(r"(a[2-9]x?|g[2-9])-")


def required(value: T | None) -> T:
    """Return a setting that `check` has already made sure is set."""
    assert value is not None
    return value


def without_empty(**values: object) -> dict[str, object]:
    return {key: value for key, value in values.items() if value}


def gpu_kind(pool: Pool) -> Kind | None:
    """Return the pool's kind of GPU, or None if it has none or the name is unknown."""
    try:
        return find_kind(pool.gpu[0]) if pool.gpu else None
    except GpuyardError:
        return None


def taints_of(pool: Pool) -> list[Taint]:
    return [parse_taint(text) for text in pool.taints]


def node_bounds(pool: Pool) -> tuple[int, int]:
    """Return the pool's minimum and maximum number of nodes."""
    return pool.nodes or 0, max(pool.max_nodes or 0, pool.nodes or 0)


def describe_machines(pool: Pool, machine: str) -> str:
    nodes, most = node_bounds(pool)
    return f"{nodes} x {machine}" + (f", scaling up to {most}" if most > nodes else "")


def mig_profiles(pool: Pool) -> list[str]:
    try:
        return parse_mix(pool.mig.profiles) if pool.mig else []
    except GpuyardError:
        return []


def owner_labels(spec: ClusterSpec, pool: str) -> dict[str, str]:
    """Return the labels that mark a machine as created by gpuyard, which changes or deletes no other."""
    return {SPEC_TAG: spec.name, POOL_TAG: pool}


def own_name(spec: ClusterSpec) -> str:
    """Return the name of the spec's network, with which those of its other infrastructure begin."""
    return f"gpuyard-{spec.name}"


def own_description(spec: ClusterSpec) -> str:
    """Return the mark of the spec's things that take no labels."""
    return f"Made by gpuyard for the spec {spec.name}"


def machine_names(spec: ClusterSpec, pool: str) -> list[str]:
    return [f"{spec.name}-{pool}-{number}" for number in range(1, (spec.pools[pool].nodes or 0) + 1)]


def total_nodes(spec: ClusterSpec) -> int:
    return sum(pool.nodes or 0 for pool in spec.pools.values())


def node_labels(name: str, pool: Pool, machine: Machine | None = None) -> dict[str, str]:
    """Return the labels of a pool's nodes: the user's, and those by which the queue knows the pool."""
    labels = pool.labels | {POOL_LABEL: label_value(name)}
    if kind := gpu_kind(pool):
        # PCI ids are no label's value.
        gpu = machine.gpu if machine else pool.gpu[0]
        labels[POOL_GPU_LABEL] = label_value(kind.model if ":" in gpu else gpu)
    return labels


def taint_texts(pool: Pool) -> list[str]:
    return sorted(map(str, taints_of(pool)))


def digest(value: object) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()[:8]


def read_token(path: str) -> str:
    if not (token := read_text(Path(path)).strip()) or not re.fullmatch(r"[!-~]+", token):
        raise RefusedError(f"{path} is not a token; give the .tok file from NVIDIA's licence server")
    return token


def machine_for(cloud: Cloud, pool: Pool) -> Machine | None:
    """Return the catalog's machine type that the pool names, or else the smallest that has its GPUs."""
    kind, count = gpu_kind(pool), pool.gpus_per_node or 1
    for machine in gpu_machines(cloud):
        is_attached = machine.most_cpus and (pool.machine or "n1-").startswith("n1-")
        if pool.machine and not is_attached:
            if machine.name == pool.machine:
                return machine
        elif kind and machine.has(kind) and machine.count == count and not machine.is_fraction:
            return replace(machine, name=pool.machine or machine.name)
    return _described_machine(pool, kind) if cloud == "google" and kind else None


def _described_machine(pool: Pool, kind: Kind) -> Machine | None:
    """Describe a Google type that the catalog lacks, from the pool's keys. `plan` checks it with Google."""
    if not (pool.machine and GOOGLE_GPU_FAMILY.match(pool.machine)):
        return None
    in_name = re.search(r"-([0-9]+)g\b", pool.machine)
    count = int(in_name[1]) if in_name else pool.gpus_per_node or 1
    family = [
        each for each in gpu_machines("google") if each.name.split("-")[0] == pool.machine.split("-")[0]
    ]
    if relative := next((each for each in family if each.has(kind)), next(iter(family), None)):
        return replace(relative, name=pool.machine, count=count, is_on_demand=True)
    return Machine(pool.machine, pool.gpu[0], count, f"nvidia-{label_value(kind.model).lower()}")
