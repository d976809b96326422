"""Follows the health of this machine's GPUs, for the agent, the local server and the `gpu` commands."""

import os
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager, suppress
from copy import deepcopy
from dataclasses import replace

from gpuyard.common import paths
from gpuyard.common.errors import GpuyardError
from gpuyard.hardware.inventory import Fault, Gpu, GpuReading, Inventory
from gpuyard.hardware.pci import address_order
from gpuyard.hardware.snapshot.tree import FolderTree
from gpuyard.hardware.source import Scan
from gpuyard.health.faults import GONE, Evidence, FaultChange, faults_of, update_record
from gpuyard.health.history import HealthHistory
from gpuyard.health.kernel_log import LiveLog, saved_events
from gpuyard.health.known_gpus import KnownGpus
from gpuyard.health.links import link_faults, remember_links
from gpuyard.health.record import FILE_NAME, Record, load, locked, save, state_folder

_BOOT_ID = "proc/sys/kernel/random/boot_id"


class HealthMonitor:
    """Joins the latest scan, the kernel's log and the stored record into each GPU's faults.

    All monitors on a machine share the record, so a fault that one has seen outlasts its line in the log
    and a restart. Creating a monitor writes nothing; `poll` and `editing` do.
    """

    def __init__(
        self,
        snapshot: str | None,
        scan: Scan,
        request_scan: Callable[[], object] = lambda: None,
        xid_rules: tuple[list[int], list[int]] | None = None,
    ) -> None:
        """`request_scan` is called when something has happened that a new scan could say more about."""
        self.scan = scan
        """The latest scan. Scanning can be slow, so the owner does that, and sets this before a poll."""
        self.xid_rules = xid_rules
        """The Xids to ignore and those to treat as fatal, if they are to replace those in the record."""
        self.gpus: tuple[Gpu, ...] = ()
        """The GPUs with their faults. A lost one keeps its place, and what was last known of it."""
        self.faults: dict[str, tuple[Fault, ...]] = {}
        """The faults of each GPU that has been present since the boot, by address; none if it is healthy."""
        self.warnings: dict[str, str] = {}
        """What keeps the monitor from seeing or remembering faults, by topic."""
        self.record_file = state_folder(snapshot) / FILE_NAME
        self.history = HealthHistory(self.record_file.parent)
        self.record = Record()
        self._request_scan = request_scan
        self._last_known: dict[str, Gpu] = {}
        self._polled: tuple[object, ...] = (scan,)
        self._stamp = (0.0, 0)
        self._log = None if snapshot else LiveLog(paths.host_root() / "dev/kmsg")
        self._boot_id = None if snapshot else FolderTree(paths.host_root()).text(_BOOT_ID)
        if self._log and self._log.problem and any(gpu.vendor == "nvidia" for gpu in scan.inventory.gpus):
            self.warnings["kernel log"] = self._log.problem
        self._stored = KnownGpus(self.record_file.parent, self._evidence().boot_id)
        self._load()
        self._evaluate()

    def poll(self) -> list[FaultChange]:
        """Take in what has happened since the last call, and store it. If nothing has, that is cheap."""
        inputs = (self.scan, self.xid_rules, self._evidence().events)
        is_edited = self._record_stamp() != self._stamp
        if inputs == self._polled and not is_edited:
            return []
        is_new_scan = self.scan is not self._polled[0]
        self._polled, before = inputs, self.faults
        # A record that can't be read must not put disabled GPUs back in service.
        with suppress(GpuyardError):
            self._load()
        loaded = deepcopy(self.record)
        self._evaluate()
        is_needed = bool(self.xid_rules) or any(self.faults.values()) or os.path.exists(self.record_file)
        # Healthy GPUs are stored too, since one may leave while no monitor runs. A capture has no boot id,
        # so nothing would ever clear its record.
        if is_needed or self.record.boot.id:
            self._store(loaded, is_needed)
        changes = self._changes_since(before)
        if is_edited or (changes and not is_new_scan):
            self._request_scan()
        return changes

    def _store(self, loaded: Record, is_needed: bool) -> None:
        try:
            with locked(self.record_file):
                # The log's news are applied anew, since another process may have edited the record meanwhile.
                stored = self._load(known=loaded)
                self._evaluate()
                if self.record != stored:
                    self._save()
                self._stored.save(self.gpus)
                self.history.save()
            self.warnings.pop("record", None)
        except (GpuyardError, OSError) as error:
            if is_needed:
                self.warnings["record"] = f"the GPUs' faults will not be remembered over a restart: {error}"

    @contextmanager
    def editing(self) -> Iterator[Record]:
        """Let the block change the record, and store that. Every other monitor notices at its next poll."""
        with locked(self.record_file):
            self._load()
            log_position = self._evaluate()
            yield self.record
            # Otherwise a monitor that can't write the record would keep an Xid that the block has removed.
            self.record.boot.skip_log_to(log_position)
            self._judge()
            self._save()
            self._stored.save(self.gpus)
            self.history.save()

    def close(self) -> None:
        if self._log:
            self._log.close()

    def _record_stamp(self) -> tuple[float, int]:
        try:
            status = os.stat(self.record_file)
        except OSError:
            return 0, 0
        return status.st_mtime, status.st_ino

    def _evidence(self) -> Evidence:
        gpus = self.scan.inventory.gpus
        is_proof = self._stamp[0] <= self.scan.started_at and not self.scan.is_driver_silent
        if self._log:
            return Evidence(gpus, self._boot_id, self._log.events(), self._log.position, is_proof)
        events = saved_events(self.scan.whole)
        position = events[-1].position if events else -1
        return Evidence(gpus, self.scan.whole.text(_BOOT_ID), events, position, is_proof)

    def _load(self, known: Record | None = None) -> Record:
        """Read the record again, and return it as it is stored."""
        self._stamp = self._record_stamp()
        self._stored.load()
        stored, boot_id = load(self.record_file), self._evidence().boot_id
        # If this monitor could not store an Xid, the file is behind what is known here.
        known = known or self.record
        boot = max(stored.boot, known.boot, key=lambda each: (each.id == boot_id, each.log_position))
        self.record = deepcopy(replace(stored, boot=boot))
        return stored

    def _save(self) -> None:
        save(self.record_file, self.record)
        self._stamp = self._record_stamp()

    def _evaluate(self) -> int:
        """Bring the record up to date, and return how far the log has been read for that."""
        if self.xid_rules:
            self.record.ignored_xids, self.record.fatal_xids = self.xid_rules
        evidence = self._evidence()
        update_record(self.record, evidence)
        # An older scan could bring back a link that an administrator has just given up.
        if evidence.can_prove_reset:
            remember_links(self.record.boot, self.scan.inventory)
        self._judge()
        return evidence.log_position

    def _judge(self) -> None:
        """Work out `gpus` and `faults` from the scan and the record, and add the changes to the history."""
        before, present = self.faults, {gpu.id: gpu for gpu in self.scan.inventory.gpus}
        self._last_known |= {address: gpu for address, gpu in present.items() if not gpu.view.is_lost}
        self.faults = dict.fromkeys(sorted([*present, *self.record.boot.seen], key=address_order), (GONE,))
        gpus, links_down = [], list(link_faults(self.record.boot, self.scan.inventory))
        for address in self.faults:
            scanned = present.get(address)
            if gpu := self._last_known.get(address) or self._recalled(address, scanned):
                if gpu is not scanned:
                    losses = scanned.view.faults if scanned else (GONE,)
                    gpu = replace(gpu, view=replace(gpu.view, faults=losses, load=GpuReading()))
                links = (fault for each, fault in links_down if each == address)
                self.faults[address] = (*faults_of(gpu, self.record), *links)
            faults = self.faults[address]
            self.faults[address] += tuple(
                self.record.repairs.faults(address, bool(faults), self.scan.started_at)
            )
            gpus += [replace(gpu, faults=self.faults[address])] if gpu else []
        self.gpus = tuple(gpus)
        self.history.add(self._changes_since(before))

    def _recalled(self, address: str, scanned: Gpu | None) -> Gpu | None:
        """Describe a GPU that was lost before this monitor began, from the scan and what others stored."""
        stored = self._stored.gpus.get(address)
        if not (scanned and stored) or scanned.view.is_hidden:
            return scanned or stored
        layout = stored.view
        view = replace(scanned.view, partition_mode=layout.partition_mode, partitions=layout.partitions)
        return replace(scanned, view=view)

    def _changes_since(self, before: dict[str, tuple[Fault, ...]]) -> list[FaultChange]:
        return [FaultChange(gpu, faults) for gpu, faults in self.faults.items() if faults != before.get(gpu)]


def with_faults(scan: Scan, snapshot: str | None) -> Inventory:
    """Return the scan's inventory, in which a GPU's first fault is its problem. Nothing is written."""
    with closing(HealthMonitor(snapshot, scan)) as monitor:
        gpus = tuple(replace(gpu, problem=gpu.faults[0].text) if gpu.faults else gpu for gpu in monitor.gpus)
    return replace(scan.inventory, gpus=gpus)
