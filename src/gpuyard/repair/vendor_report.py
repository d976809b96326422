"""Gathers, in one archive, what a vendor asks for before it replaces a card."""

import io
import json
import os
import re
import tarfile
import tempfile
import time
from collections.abc import Iterator
from contextlib import closing
from dataclasses import asdict
from pathlib import Path

from gpuyard import __version__
from gpuyard.common import paths
from gpuyard.common.errors import GpuyardError, HostError, RefusedError
from gpuyard.hardware.snapshot.tree import FileTree, FolderTree
from gpuyard.hardware.source import scan
from gpuyard.health.commands import find_address
from gpuyard.health.monitor import HealthMonitor
from gpuyard.repair.programs import on_host
from gpuyard.repair.remedies import Card, cards_of

FORMAT_VERSION = 1

_BUG_REPORT_S = 600
_MACHINE_FACTS = ("sys_vendor", "product_name", "product_serial", "bios_version")
_DEVICE_FILES = (
    "serial_number",
    "unique_id",
    "vbios_version",
    "product_number",
    "aer_dev_*",
    "ras/*_err_count",
    "ras/aca_*",
    "ras/gpu_vram_bad_pages",
)
_TEMPORARY_FOLDERS = ("/tmp", "/run", "/dev/shm")


def write_report(snapshot: str | None, name: str, out: Path | None) -> tuple[Path, list[str]]:
    """Return the archive's path, and why each thing is missing that it lacks."""
    if not snapshot and os.geteuid() != 0:
        raise RefusedError("the kernel's log and the serial numbers need root; run this with sudo")
    with closing(HealthMonitor(snapshot, scan(snapshot))) as monitor:
        card = cards_of(monitor)[find_address(monitor, name)]
    stem = f"gpu-{re.sub('[:.]', '-', card.address)}-{time.strftime('%Y%m%d-%H%M%S')}"
    path, missing = out or Path(f"{stem}.tar.gz"), list[str]()
    tree = monitor.scan.whole if snapshot else FolderTree(paths.host_root())
    try:
        # The vendor's script also lists the host's processes and settings.
        with (
            open(os.open(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600), "wb") as file,
            tarfile.open(fileobj=file, mode="w:gz") as archive,
        ):
            files = dict(_read_files(tree, card))
            files |= {} if snapshot else dict(_run_programs(card, missing))
            files["report.json"] = _summary(monitor, card, tree, missing, is_simulated=bool(snapshot))
            for member, data in files.items():
                info = tarfile.TarInfo(f"{stem}/{member}")
                info.size, info.mtime = len(data), int(time.time())
                archive.addfile(info, io.BytesIO(data))
    except OSError as error:
        raise GpuyardError(f"can't write {path}: {error.strerror}; name another file with --out") from error
    return path, missing


def _summary(
    monitor: HealthMonitor, card: Card, tree: FileTree, missing: list[str], is_simulated: bool
) -> bytes:
    repairs = monitor.record.repairs
    case = repairs.case_of(card.address)
    summary = {
        "version": FORMAT_VERSION,
        "gpuyard": __version__,
        "simulated": is_simulated,
        "machine": {name: tree.text(f"sys/class/dmi/id/{name}") for name in _MACHINE_FACTS},
        "kernel": tree.text("proc/sys/kernel/osrelease"),
        "gpu": card.gpu.to_json() if card.gpu else {"address": card.address, "model": card.model},
        "faults": [asdict(each) for each in card.faults],
        "case": case and asdict(case),
        "repairs": [asdict(each) for each in repairs.events if card.address in each.text],
        "history": [each._asdict() for each in monitor.history.entries() if each.gpu == card.address],
        "missing": missing,
    }
    return json.dumps(summary, indent=2).encode()


def _read_files(tree: FileTree, card: Card) -> Iterator[tuple[str, bytes]]:
    patterns = (
        *(f"sys/bus/pci/devices/{card.address}/{name}" for name in _DEVICE_FILES),
        f"proc/driver/nvidia/gpus/{card.address}/information",
        # A snapshot has these.
        *("dmesg*", "nvidia-smi.xml"),
    )
    for path in (path for pattern in patterns for path in tree.glob(pattern)):
        if text := tree.text(path):
            yield path, text.encode()


def _run_programs(card: Card, missing: list[str]) -> Iterator[tuple[str, bytes]]:
    vendor = card.gpu.vendor if card.gpu else None
    commands: dict[str, tuple[str, ...]] = {
        "dmesg.txt": ("dmesg",),
        # A reboot for the repair has taken the fault's own lines from dmesg.
        "kernel-log-before-the-boot.txt": (
            "journalctl",
            "--dmesg",
            "--boot=-1",
            "--no-pager",
            "--lines=20000",
        ),
        "lspci.txt": ("lspci", "-vvv", "-s", card.address),
    }
    if vendor == "amd":
        for topic in ("static", "firmware", "metric", "bad-pages"):
            commands[f"amd-smi-{topic}.txt"] = ("amd-smi", topic, "--gpu", card.address)
    elif vendor != "intel":
        commands["nvidia-smi.txt"] = ("nvidia-smi", "-q", "-i", card.address)
    for member, command in commands.items():
        try:
            yield member, on_host(*command).encode()
        except HostError as error:
            missing.append(f"{member}: {error}")
    if vendor in ("nvidia", None):
        try:
            yield "nvidia-bug-report.log.gz", _nvidia_bug_report()
        except (HostError, OSError) as error:
            missing.append(f"nvidia-bug-report.log.gz: {error}")


def _nvidia_bug_report() -> bytes:
    # A pod has the host's root filesystem read-only.
    parents = (each for each in map(paths.on_host, _TEMPORARY_FOLDERS) if os.access(each, os.W_OK))
    with tempfile.TemporaryDirectory(prefix="gpuyard-", dir=next(parents, paths.on_host("/tmp"))) as folder:
        log = Path(folder, "nvidia-bug-report.log")
        # Without --safe-mode it can hang on a dead GPU. It adds .gz to the name.
        options = "--safe-mode", "--extra-system-data", "--output-file", str(paths.as_on_host(log))
        on_host("nvidia-bug-report.sh", *options, timeout_s=_BUG_REPORT_S)
        return log.with_suffix(".log.gz").read_bytes()
