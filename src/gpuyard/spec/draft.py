"""Writing a first, commented spec from scanned hosts."""

import re
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import tomlkit

from gpuyard.catalog import vgpu
from gpuyard.catalog.kinds import Kind, find_kind
from gpuyard.catalog.mig import cards_of
from gpuyard.catalog.vendors import VENDOR_IDS
from gpuyard.common.errors import GpuyardError
from gpuyard.common.text import printable
from gpuyard.hardware.inventory import Gpu
from gpuyard.solvers.amd import choose_amd
from gpuyard.solvers.nvidia import Pins, choose_nvidia
from gpuyard.spec.schema import Ssh, Use


@dataclass(frozen=True)
class _Shape:
    """What the hosts of one pool have in common."""

    models: tuple[str, ...]
    count: int
    use: Use


def draft_spec(name: str, hosts: Mapping[str, list[Gpu]], ssh: Ssh) -> str:
    pools: dict[_Shape, list[str]] = {}
    for host, gpus in hosts.items():
        shape = _Shape(tuple(sorted({_model(gpu) for gpu in gpus})), len(gpus), _use(gpus))
        pools.setdefault(shape, []).append(host)
    lines = [
        "# `gpuyard check` tests this file, `gpuyard plan` shows what it would change, and `gpuyard apply`",
        "# changes it. Settings that are commented out are examples.",
        "version = 1",
        _setting("name", name),
        "",
        "[ssh]  # what is not set here comes from ~/.ssh/config",
        *(
            [_setting(key, value) for key, value in ssh if value]
            or ['# user = "admin"  # root, or one with sudo']
        ),
        "",
        "[kubernetes]  # `gpuyard up` adds a control plane here, unless the hosts have a cluster",
        '# kubeconfig = "~/.kube/config"  # of a cluster that the hosts are in, or are to join',
    ]
    taken: Counter[str] = Counter()
    for shape, members in pools.items():
        stem = re.sub(r"[^a-z0-9]+", "-", "-".join(shape.models).lower())[:50] or "no-gpu"
        taken[stem] += 1
        lines += ["", *_pool(stem if taken[stem] == 1 else f"{stem}_{taken[stem]}", shape, members)]
    return "\n".join(lines) + "\n"


def with_kubernetes(text: str, settings: Mapping[str, object]) -> str:
    """Return a spec's text with these keys set under [kubernetes]. Its comments and layout stay."""
    document = tomlkit.parse(text.replace("\r\n", "\n"))
    if "kubernetes" in document:
        table: Any = document["kubernetes"]
        for key, value in settings.items():
            table[key] = value
    else:
        document["kubernetes"] = settings
    return tomlkit.dumps(document).replace("\n", "\r\n" if "\r\n" in text else "\n")


def _setting(key: str, value: object) -> str:
    item = tomlkit.item(value)
    if isinstance(item, tomlkit.items.Array) and len(item.as_string()) > 90:
        item.multiline(True)
    return f"{key} = {item.as_string()}"


def _model(gpu: Gpu) -> str:
    """Name a card by its model and, where needed, its memory size. Fall back on its PCI ids."""
    sized = re.search(r"\b[0-9]+GB\b", " ".join(gpu.names))
    for name in (f"{gpu.model}-{sized[0]}" if sized else None, gpu.model):
        try:
            if name and gpu.is_model(name) and gpu.device_id in (*find_kind(name).device_ids, None):
                return name
        except GpuyardError:
            continue
    return f"{VENDOR_IDS[gpu.vendor]}:{gpu.device_id}" if gpu.device_id else ""


def _use(gpus: list[Gpu]) -> Use:
    if gpus and all(gpu.driver == "vfio-pci" for gpu in gpus):
        return "passthrough"
    return "vgpu" if any(gpu.virtual_functions and gpu.vendor == "nvidia" for gpu in gpus) else "containers"


def _pool(name: str, shape: _Shape, hosts: list[str]) -> list[str]:
    lines = [f"[pools.{name}]", _setting("hosts", hosts)]
    if not shape.count:
        return ["# These hosts have no GPU, and are left alone unless they join a cluster.", *lines]
    models = shape.models if all(shape.models) else ()
    kinds = [find_kind(model) for model in models]
    if models:
        lines.append(_setting("gpu", list(models) if models[1:] else models[0]))
    lines += [
        _setting("gpus_per_node", shape.count),
        f'use = "{shape.use}"  # containers, passthrough or vgpu',
    ]
    examples = {"containers": (_driver_example, _mig_example), "vgpu": (_vgpu_example,), "passthrough": ()}
    for example in examples[shape.use] if kinds else ():
        try:
            lines += [f"# {line}" for line in example(name, kinds)]
        except GpuyardError as error:
            if example is not _mig_example:
                lines.append(f"# Note: {printable(str(error))}")
    return lines


def _driver_example(pool: str, kinds: list[Kind]) -> list[str]:
    lines = []
    if nvidia := [kind for kind in kinds if kind.vendor == "nvidia"]:
        choice = choose_nvidia(nvidia, Pins())
        lines += [
            f"branch = {choice.branch.number}",
            f'module = "{choice.module}"',
            f'cuda = "{choice.cuda}"',
        ]
    if amd := [kind for kind in kinds if kind.vendor == "amd"]:
        lines.append(f'rocm = "{choose_amd(amd, None).rocm}"')
    return (
        [f"[pools.{pool}.driver]  # unpinned, a driver that is installed and fits is kept", *lines]
        if lines
        else []
    )


def _mig_example(pool: str, kinds: list[Kind]) -> list[str]:
    smallest = cards_of(kinds[0])[0].profiles[0]
    return [] if kinds[1:] else [f"[pools.{pool}.mig]", f'profiles = ["{smallest.most}x{smallest.name}"]']


def _vgpu_example(pool: str, kinds: list[Kind]) -> list[str]:
    return [f"[pools.{pool}.vgpu]", f'types = {{ "{vgpu.type_prefixes(kinds[0])[0]}-4Q" = 2 }}']
