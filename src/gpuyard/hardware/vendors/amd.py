"""Support for AMD's GPUs, read from amdgpu's PCI attributes and from its compute driver, KFD."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from gpuyard.common.units import MIB
from gpuyard.hardware.inventory import DriverReport, DriverView, Fault, Gpu, Partition
from gpuyard.hardware.numbers import decimal
from gpuyard.hardware.pci import PciFunction, address_of
from gpuyard.hardware.sampling.samples import ProcessUse
from gpuyard.hardware.sampling.sysfs import SysfsSampler
from gpuyard.hardware.snapshot.collect import KFD_NODES, PCI_DEVICES, Snapshot
from gpuyard.hardware.snapshot.tree import FileTree, FolderTree
from gpuyard.hardware.sysfs import Gauges, drm_nodes, read_load
from gpuyard.hardware.vendors.support import Variables, VendorSupport

_XGMI_LINK = 11
# Frame buffer that the CPU can, and cannot, see.
_VIDEO_HEAPS = (1, 2)
_FUNCTION_BITS = 7
_UNLISTED = "ROCm's kernel driver does not list it: it is unsupported, or hidden from here"


@dataclass(frozen=True)
class _KfdNode:
    """A GPU, or one partition of it."""

    number: int
    index: int
    """Its place among the GPU nodes, which is how ROCm numbers devices."""
    facts: dict[str, int]
    memory_mib: int | None

    @property
    def render_node(self) -> str | None:
        minor = self.facts.get("drm_render_minor")
        return f"dri/renderD{minor}" if minor else None

    @property
    def compute_units(self) -> int | None:
        simds, per_unit = self.facts.get("simd_count"), self.facts.get("simd_per_cu")
        return simds // per_unit if simds and per_unit else None


def _read_driver(snapshot: Snapshot, bound: list[PciFunction]) -> DriverReport:
    report = DriverReport()
    drm = drm_nodes(snapshot)
    cards: dict[str, list[_KfdNode]] = {function.address: [] for function in bound}
    for node in _read_nodes(snapshot):
        address = _address(node, cards, drm)
        siblings = cards.setdefault(address, [])
        if any(_contradicts(node, sibling) for sibling in siblings):
            report.notes.append(
                f"KFD lists two different GPUs at {address}, and they count as one; "
                "`lspci -Dnnk` would settle it"
            )
        else:
            siblings.append(node)
    has_kfd = snapshot.is_folder(KFD_NODES)
    for position, (address, nodes) in enumerate(cards.items()):
        indices = tuple(node.index for node in nodes) if has_kfd else (position,)
        report.views[address] = _view(snapshot, address, nodes, indices, drm)
    address_by_node = {node.number: address for address, nodes in cards.items() for node in nodes}
    for number, address in address_by_node.items():
        for link in _all_properties(snapshot, f"{KFD_NODES}/{number}/io_links"):
            peer = address_by_node.get(link.get("node_to", -1))
            if link.get("type") == _XGMI_LINK and peer and peer != address:
                report.links[frozenset((address, peer))] = "XGMI"
    return report


def _properties(snapshot: FileTree, folder: str) -> dict[str, int]:
    pairs = (line.partition(" ") for line in (snapshot.text(f"{folder}/properties") or "").splitlines())
    return {key: number for key, _, value in pairs if (number := decimal(value)) is not None}


def _all_properties(snapshot: Snapshot, folder: str) -> list[dict[str, int]]:
    return [_properties(snapshot, f"{folder}/{name}") for name in snapshot.names(folder)]


def _read_nodes(snapshot: Snapshot) -> list[_KfdNode]:
    nodes: list[_KfdNode] = []
    for number in sorted(
        int(name) for name in snapshot.names(KFD_NODES) if re.fullmatch("[0-9]{1,20}", name)
    ):
        facts = _properties(snapshot, f"{KFD_NODES}/{number}")
        # Processors are nodes too, with no SIMD units and no render node.
        if facts.get("simd_count") or facts.get("drm_render_minor"):
            banks = _all_properties(snapshot, f"{KFD_NODES}/{number}/mem_banks")
            size = sum(
                bank.get("size_in_bytes", 0) for bank in banks if bank.get("heap_type", 1) in _VIDEO_HEAPS
            )
            nodes.append(_KfdNode(number, len(nodes), facts, size >> 20 or None))
    return nodes


def _address(node: _KfdNode, known: Iterable[str], drm: dict[str, list[str]]) -> str:
    if owner := next((address for address in known if node.render_node in drm.get(address, ())), None):
        return owner
    # A partition puts its own number where the address has the function.
    domain, location = node.facts.get("domain", 0) & 0xFFFFFFFF, node.facts.get("location_id", 0)
    exact = address_of(domain, location)
    return exact if exact in known else address_of(domain, location & ~_FUNCTION_BITS)


def _contradicts(node: _KfdNode, other: _KfdNode) -> bool:
    same = {key: node.facts.get(key) == other.facts.get(key) for key in ("location_id", "unique_id")}
    return same["location_id"] and not same["unique_id"]


def _total(values: list[int | None]) -> int | None:
    return None if not values or None in values else sum(filter(None, values))


def _view(
    snapshot: Snapshot,
    address: str,
    nodes: list[_KfdNode],
    indices: tuple[int, ...],
    drm: dict[str, list[str]],
) -> DriverView:
    def attribute(name: str) -> str | None:
        return snapshot.text(f"{PCI_DEVICES}/{address}/{name}") or None

    facts = nodes[0].facts if nodes else {}
    renders = [node.render_node for node in nodes if node.render_node]
    # Partitions after the first have card nodes too, on devices that are not PCI devices.
    owners = [owner for owner, names in drm.items() if owner == address or set(names) & set(renders)]
    modes = [mode for kind in ("compute", "memory") if (mode := attribute(f"current_{kind}_partition"))]
    details = {
        "simd_count": _total([node.facts.get("simd_count") for node in nodes]),
        "cu_count": _total([node.compute_units for node in nodes]),
        "src_version": snapshot.text("sys/module/amdgpu/srcversion"),
        "compute_partitioning": attribute("available_compute_partition"),
        "memory_partitioning": attribute("available_memory_partition"),
    }
    partitions = tuple(
        _partition(index, modes[0] if modes else None, node, drm)
        for index, node in enumerate(nodes)
        if len(nodes) > 1
    )
    video_mib = (decimal(attribute("mem_info_vram_total")) or 0) >> 20
    return DriverView(
        version=snapshot.text("sys/module/amdgpu/version"),
        device_id=f"{facts['device_id']:04x}" if facts.get("device_id") else None,
        name=attribute("product_name"),
        memory_mib=video_mib or _total([node.memory_mib for node in nodes]),
        uuid=f"GPU-{facts['unique_id']:016x}" if facts.get("unique_id") else None,
        partition_mode="/".join(modes) or None,
        partitions=partitions,
        indices=indices,
        device_nodes=tuple(sorted({*renders, *(name for owner in owners for name in drm[owner])})),
        problem=None if indices else _UNLISTED,
        details={key: str(value) for key, value in details.items() if value},
        faults=tuple(_ras_faults(snapshot, address)),
        load=read_load(Gauges(snapshot, address)),
    )


def _partition(index: int, mode: str | None, node: _KfdNode, drm: dict[str, list[str]]) -> Partition:
    owner = next((owner for owner, names in drm.items() if node.render_node in names), None)
    return Partition(
        index,
        mode,
        node.memory_mib,
        node.compute_units,
        device_nodes=tuple(drm[owner] if owner else filter(None, [node.render_node])),
        details={"kernel_device": owner} if owner else {},
    )


def _ras_faults(snapshot: Snapshot, address: str) -> Iterator[Fault]:
    """Yield a fault for each block of the chip that has had uncorrectable errors since the driver loaded."""
    folder = f"{PCI_DEVICES}/{address}/ras"
    for name in snapshot.names(folder):
        if errors := re.search(r"^ue: ([1-9][0-9]*)", snapshot.text(f"{folder}/{name}") or "", re.MULTILINE):
            # From the MI300 on, some drivers name the files aca_umc and so on.
            block = name.removesuffix("_err_count").removeprefix("aca_")
            text = f"uncorrectable errors in its {block} block: {errors[1]}; reboot"
            yield Fault("RasErrors", text, is_fatal=True)


def _memory_by_process(tree: FileTree) -> dict[str, list[ProcessUse]]:
    """KFD lists each process's memory on each GPU, in a file named after the GPU's id."""
    sizes = {file: decimal(tree.text(file)) for file in tree.glob("sys/class/kfd/kfd/proc/[0-9]*/vram_*")}
    by_gpu: defaultdict[str, Counter[int]] = defaultdict(Counter)
    for folder in tree.glob(f"{KFD_NODES}/*") if sizes else ():
        facts, name = _properties(tree, folder), f"/vram_{tree.text(f'{folder}/gpu_id')}"
        address = address_of(facts.get("domain", 0), facts.get("location_id", 0) & ~_FUNCTION_BITS)
        for file, size in sizes.items():
            if size and file.endswith(name):
                by_gpu[address][int(file.split("/")[-2])] += size
    return {
        address: [ProcessUse(pid, None, size / MIB) for pid, size in by_pid.items()]
        for address, by_pid in by_gpu.items()
    }


def _processes(gpus: Sequence[Gpu], root: Path) -> dict[str, set[int]]:
    processes = _memory_by_process(FolderTree(root))
    return {gpu.id: {each.pid for each in processes.get(gpu.address or "", ())} for gpu in gpus}


def _show(indices: list[str], _uuids: list[str] | None, environment: Mapping[str, str]) -> Variables:
    variables = {"ROCR_VISIBLE_DEVICES": ",".join(indices)}
    if "CUDA_VISIBLE_DEVICES" in environment:
        # HIP obeys CUDA's variable unless its own is set, and counts within what ROCr shows.
        variables["HIP_VISIBLE_DEVICES"] = ",".join(map(str, range(len(indices))))
    return variables


AMD = VendorSupport(
    _read_driver,
    _processes,
    partial(SysfsSampler, processes=_memory_by_process),
    _show,
    hide={"ROCR_VISIBLE_DEVICES": ""},
    also_obeyed=("HIP_VISIBLE_DEVICES", "GPU_DEVICE_ORDINAL"),
    shared_nodes=("kfd",),
    required_nodes=("kfd",),
)
