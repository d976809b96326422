"""This machine as a batch node: its cards, and which of them can't take a job right now."""

import asyncio
import logging
import os
import time
from collections import Counter
from collections.abc import AsyncIterator, Callable, Collection, Iterator
from contextlib import asynccontextmanager, closing
from dataclasses import replace

from gpuyard.batch.config.server import Config
from gpuyard.batch.runner import NodeDetails
from gpuyard.catalog.vendors import VENDOR_IDS
from gpuyard.common.background import start_background
from gpuyard.common.errors import GpuyardError
from gpuyard.common.json_types import Json
from gpuyard.common.paths import MAINTENANCE
from gpuyard.common.units import MIB
from gpuyard.dialects.gridengine.architectures import arch_name
from gpuyard.hardware.inventory import Gpu, Partition
from gpuyard.hardware.memory import memory_bytes
from gpuyard.hardware.source import scan
from gpuyard.health.faults import DISABLED
from gpuyard.health.links import LINK_FAULTS
from gpuyard.health.monitor import HealthMonitor
from gpuyard.runners.local.cores import cores_by_numa_node
from gpuyard.runners.local.details import card_details, machine_load
from gpuyard.runners.local.gpu_locks import GpuLocks
from gpuyard.runners.local.occupancy import SLOW_S, VALID_S, Occupancy
from gpuyard.runners.local.repairs import LocalRepairs
from gpuyard.scheduler.availability import GpuFault, Unavailability, UnavailableKind
from gpuyard.scheduler.nodes import GLOBAL, Card, Node, Shape

log = logging.getLogger(__name__)

_HEALTH_POLL_S = 0.25
_BETWEEN_SCANS_S = 1


def _mig_name(gpu: Gpu, instance: Partition) -> str | None:
    """Return the name by which CUDA finds a MIG instance: its UUID, or else its place on its GPU."""
    parts = (gpu.view.uuid, instance.details.get("gpu_instance"), instance.details.get("compute_instance"))
    return instance.uuid or ("MIG-{}/{}/{}".format(*parts) if all(parts) else None)


def _units(gpu: Gpu) -> Iterator[tuple[Gpu, str | None]]:
    """Yield the GPU, or its MIG instances with their profiles."""
    instances = [each for each in gpu.view.partitions if _mig_name(gpu, each) and each.profile]
    if not instances or gpu.view.partition_mode != "MIG":
        yield gpu, None
        return
    for each in instances:
        nodes = each.device_nodes or gpu.view.device_nodes
        view = replace(gpu.view, uuid=_mig_name(gpu, each), indices=(), device_nodes=nodes)
        unit = replace(gpu, id=f"{gpu.id}/{each.index}", memory_mib=each.memory_mib, view=view, problem=None)
        yield unit, each.profile


def _card(gpu: Gpu, mig: str | None) -> Card:
    # A lost GPU may come back, so a job that needs it waits. A problem would have the job refused.
    is_passing = gpu.view.is_lost and not gpu.view.is_hidden
    facts = (gpu.memory_mib, gpu.compute_capability, gpu.integrated, mig, None if is_passing else gpu.problem)
    return Card(gpu.id, gpu.vendor, gpu.label, gpu.names, f"{VENDOR_IDS[gpu.vendor]}:{gpu.device_id}", *facts)


class LocalNode:
    """The local runner's only node. With a snapshot, it takes no locks and looks for no other users."""

    def __init__(
        self, snapshot: str | None, slots: int | None, config: Config, is_system: bool = False
    ) -> None:
        self.name, self.arch = os.uname().nodename, arch_name(os.uname().machine)
        self.config = config
        self.locks = GpuLocks(on_release=self._publish)
        self.in_our_use: Counter[str] = Counter()
        """How many of this server's jobs run on each card."""
        self._snapshot, self._slots = snapshot, slots
        self._repairing = LocalRepairs(self.name, bool(snapshot), is_system)
        self.repairs = self._repairing.board
        self._on_change: Callable[[Node], None] = lambda _: None
        self._occupancy = Occupancy(self._publish)
        self._check: asyncio.Task[None] | None = None
        self._next_check: asyncio.TimerHandle | None = None
        self._scanning = asyncio.Lock()
        self._scan_began = self._loads_read_at = 0.0
        self._is_closed = self._is_scan_wanted = False
        self._health = HealthMonitor(
            snapshot, scan(snapshot), lambda: start_background(self.refresh(self.config))
        )
        self._build_shape()

    @asynccontextmanager
    async def watching(self, on_change: Callable[[Node], None]) -> AsyncIterator[None]:
        """Follow the GPUs' health, and report each change of the node, while the context lasts."""
        self._on_change = on_change
        for warning in self._health.warnings.values():
            log.warning("%s", warning)
        if self.node().closure():
            self.look()
        with closing(self._health):
            following = start_background(self._follow_health())
            try:
                yield
            finally:
                following.cancel()

    async def _follow_health(self) -> None:
        while True:
            if self._poll_health():
                self._publish()
            if self._is_scan_wanted and time.monotonic() > self._scan_began + _BETWEEN_SCANS_S:
                self._is_scan_wanted = False
                start_background(self.refresh(self.config))
            self._repairing.update(self._health, [*self.in_our_use, *self.locks.held_elsewhere])
            await asyncio.sleep(_HEALTH_POLL_S)

    def scan_soon(self) -> None:
        """A task has failed on a GPU, and some faults show only in the driver's counters."""
        self._is_scan_wanted = True

    def _poll_health(self) -> bool:
        """Return whether any GPU's faults have changed."""
        changes = self._health.poll()
        for change in changes:
            log.info("GPU %s: %s", change.address, change.text)
        if changes:
            self._build_shape()
            if warning := self._health.warnings.get("record"):
                log.warning("%s", warning)
        return bool(changes)

    def _build_shape(self) -> None:
        found, config = self._health.scan, self.config
        self.dev_folder, self.gpus = found.dev_folder, self._health.gpus
        units = [unit for gpu in self.gpus for unit in _units(gpu)]
        self.units = {gpu.id: gpu for gpu, _ in units}
        self.cores = cores_by_numa_node(os.sched_getaffinity(0))
        slots = self._slots or config.slots or len(os.sched_getaffinity(0))
        memory_mib = config.memory_mib or memory_bytes()["MemTotal"] // MIB
        cards = tuple(_card(*unit) for unit in units)
        self.shape = Shape(slots, memory_mib, cards, found.inventory.links, config.counts(per_host=True))

    async def refresh(self, config: Config) -> None:
        """Scan the machine again. Callers that ask at the same time share one scan."""
        asked_at, self.config = time.monotonic(), config
        async with self._scanning:
            # During maintenance, NVML would keep `apply` from unloading the driver.
            if self._scan_began < asked_at and not self._is_in_maintenance():
                self._scan_began = time.monotonic()
                try:
                    self._health.scan = await asyncio.to_thread(scan, self._snapshot)
                    self._loads_read_at = self._scan_began
                    self._poll_health()
                    self._is_closed = False
                # At the process limit, a thread that can't start raises RuntimeError.
                except (GpuyardError, OSError, RuntimeError) as error:
                    log.error("the GPUs could not be read again: %s", error)
                self._build_shape()
            self._publish()

    async def refresh_idle_gpus(self) -> None:
        unchecked = {gpu.id for gpu in self._idle_gpus() if not self.is_known_free(gpu.id)}
        if unchecked - self._occupancy.not_free.keys():
            await asyncio.wait([self.look()], timeout=SLOW_S + 1)

    def nodes(self) -> list[Node]:
        return [self.node()]

    def current_name(self, name: str) -> str:
        return name if name == GLOBAL else self.name

    def node(self) -> Node:
        # The node stays closed until a scan has read what `apply` changed.
        self._is_closed |= self._is_in_maintenance()
        faults = tuple(
            GpuFault(address, fault.text, fault.is_fatal)
            for address, faults in self._health.faults.items()
            for fault in faults
            if fault.is_fatal or fault.kind in LINK_FAULTS
        )
        return Node(self.name, self.shape, tuple(self._unavailable()), gpu_faults=faults)

    def _unavailable(self) -> Iterator[Unavailability]:
        if self._is_closed:
            text = f"`gpuyard apply` is servicing this host ({MAINTENANCE})"
            yield Unavailability(self.name, "maintenance", "gpuyard apply", text)
        for card, gpu in self.units.items():
            kind: UnavailableKind = "in_use"
            if gpu.faults:
                kind, text = (
                    "gpu_disabled" if gpu.faults[0].kind == DISABLED else "gpu_fault",
                    gpu.faults[0].text,
                )
            elif card in self.locks.held_elsewhere:
                text = "held by another gpuyard server"
            elif not (text := self._occupancy.not_free.get(card, "")):
                continue
            yield Unavailability(self.name, kind, "gpuyard", text, (card,))

    def _is_in_maintenance(self) -> bool:
        return not self._snapshot and os.path.exists(MAINTENANCE)

    def _publish(self) -> None:
        self._on_change(self.node())
        if self._next_check:
            self._next_check.cancel()
        if self._is_closed or self._occupancy.not_free:
            self._next_check = asyncio.get_running_loop().call_later(VALID_S, self.look)

    def take(self, cards: Collection[str]) -> bool:
        """Lock the cards for a job. If the scheduler was wrong about them, report it and return False."""
        if cards and self._poll_health():
            self._publish()
        is_taken = all(card in self.units and not self.units[card].faults for card in cards)
        if is_taken and not self._snapshot:
            # A card that an adopted job shares is locked by that job's shepherd.
            is_taken = all(card in self.in_our_use or self.locks.take(card) for card in cards)
        if is_taken and not self._is_in_maintenance():
            return True
        self._publish()
        return False

    def use(self, cards: Collection[str], change: int) -> None:
        """Count a job that starts on the cards (1), or leaves them (-1)."""
        for card in cards:
            self.in_our_use += Counter({card: change})
            self._occupancy.note_own_use(card)

    def is_known_free(self, card: str) -> bool:
        """Return whether a job may start on the card with no new check for other users."""
        return bool(self._snapshot) or card in self.in_our_use or self._occupancy.was_just_free(card)

    def _idle_gpus(self) -> list[Gpu]:
        usable = (gpu for gpu in self.units.values() if not gpu.problem and not gpu.faults)
        return [gpu for gpu in usable if gpu.id not in self.in_our_use]

    def look(self) -> asyncio.Task[None]:
        """Start a check of the idle GPUs, or of a closed node, unless one is under way."""
        if not self._check or self._check.done():
            is_closed = self._is_closed or self._is_in_maintenance()
            work = self.refresh(self.config) if is_closed else self._occupancy.check(self._idle_gpus())
            self._check = start_background(work)
        return self._check

    def describe(self, node: str) -> NodeDetails:
        outdated = {card for card, at in self._occupancy.changed_at.items() if at >= self._loads_read_at}
        return {
            "pool": None,
            # Nothing tells when another server's job began, so the load of its cards may be outdated too.
            "gpus": card_details(self.units.values(), self.gpus, outdated | self.locks.held_elsewhere),
            "links": [{"between": sorted(pair), "type": link} for pair, link in self.shape.links.items()],
            "history": [each._asdict() for each in self._health.history.entries()],
        }

    def load(self, node: str) -> Json:
        return machine_load()
