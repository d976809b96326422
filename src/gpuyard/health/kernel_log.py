"""Reads the errors of the GPUs' drivers from the kernel's log, live or as someone saved it."""

import os
import re
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import lru_cache
from pathlib import Path
from typing import Literal

from gpuyard.hardware.pci import parse_address
from gpuyard.hardware.snapshot.tree import TERMINAL_CODES, FileTree

# NVIDIA's driver may leave out the function.
LOGGED_ADDRESS = r"(?P<gpu>[0-9a-fA-F]{4,8}:[0-9a-fA-F]{2}:[0-9a-fA-F]{2}(?:\.[0-7])?)"
INSTALLED_GPU = r"\(PCI ID: [0-9a-f:]+\) installed in this system"
OFF_THE_BUS = 79
RECOVERY_XID = 154
# How a driver begins a message about one device. amdgpu may name itself once more.
LOGGED_DEVICE = rf"\b(?:amdgpu|i915|xe|nvidia) {LOGGED_ADDRESS}: (?:(?:amdgpu:|\[drm]|\*ERROR\*|GT\d:) )*"
FAILED_RESET = (
    rf"{LOGGED_DEVICE}(?:GPU reset\(\d+\) failed|GPU Recovery Failed|ASIC reset failed"
    r"|Failed to initialize GPU|Failed to reset chip|CRITICAL: Xe has declared device)"
)
TOO_MANY_BAD_PAGES = (
    rf"{LOGGED_DEVICE}(?:Saved bad pages\W+\d+\W+reaches threshold|RAS records:\d+ exceed threshold)"
)
FATAL_SXID = rf"SXid \(PCI:{LOGGED_ADDRESS}\): (?P<code>\d{{1,6}}), Fatal"

# What a message that is no Xid says. A ring's timeout is not among them: a job can cause one, and amdgpu
# then resets the GPU by itself.
Message = Literal["reset failed", "reset succeeded", "bad pages", "switch failed", "uncorrectable"]
_MESSAGES: dict[Message, str] = {
    "reset failed": FAILED_RESET,
    "reset succeeded": rf"{LOGGED_DEVICE}GPU reset\(\d+\) succeeded",
    "bad pages": TOO_MANY_BAD_PAGES,
    "switch failed": FATAL_SXID,
    # A line "in total" follows each reading of the counters, and is no news.
    "uncorrectable": rf"{LOGGED_DEVICE}(?:\{{\d+}}\s*)?(?:socket: \d+, die: \d+,? )?"
    r"(?:(?:\d+ new|(?P<code>[1-9]\d{0,8})) uncorrectable hardware errors detected in (?P<block>\w+) block"
    r"|uncorrectable hardware error\s*\()",
}
_DRIVERS = re.compile(r"NVRM|SXid|\b(?:amdgpu|i915|xe) ")

_EVENTS = (
    # A MIG instance may be named after the address.
    rf"\bXid \((?:PCI:)?{LOGGED_ADDRESS}[^)\n]{{0,40}}\): (?P<xid>\d{{1,4}})(?P<detail>[^\n]*)",
    # A GPU can fall off the bus with no Xid.
    rf"GPU {LOGGED_ADDRESS}(?:: GPU| {INSTALLED_GPU}) has fallen off the bus",
    r"loading NVIDIA UNIX",
)
_DRIVER_PREFIX = re.compile(r"^.*?NVRM: |NVRM: ")
_SAVED_LOGS = ("dmesg*", "facts/kernel-log")
_RECORD_BYTES = 8192


@dataclass(frozen=True)
class LogEvent:
    """An error of one device or, with no address, a load of NVIDIA's driver, which starts its GPUs afresh."""

    position: int
    address: str | None
    xid: int = 0
    is_fatal: bool = False
    """Whether the message calls itself fatal, as NVLink's Xids do."""
    recovery: int | None = None
    """The action that an Xid 154 asks for, where 0 is none."""
    message: Message | None = None
    """What it says, if it is no Xid. A switch's SXid, or a block's count of errors, is in `xid`."""
    block: str | None = None


class LogText:
    """Text from dmesg, /dev/kmsg or the journal, without colours and the prefixes of the driver's lines."""

    def __init__(self, log: str) -> None:
        lines = TERMINAL_CODES.sub("", log).replace("\\x0a", "\n").splitlines()
        self._text = "\n".join(_DRIVER_PREFIX.sub("", " ".join(line.split())) for line in lines)

    def find(self, pattern: str) -> Iterator[re.Match[str]]:
        """Yield the matches. A space also matches a line break, since the driver wraps its messages."""
        return re.finditer(pattern.replace(" ", r"\s+"), self._text, re.DOTALL)

    def events(self) -> list[LogEvent]:
        """Return the events in order, each with the number of its line as its position."""
        patterns = [*((None, pattern) for pattern in _EVENTS), *_MESSAGES.items()]
        matches = [(found, message) for message, pattern in patterns for found in self.find(pattern)]
        events, line, offset = [], 0, 0
        for found, message in sorted(matches, key=lambda each: each[0].start()):
            line, offset = line + self._text.count("\n", offset, found.start()), found.start()
            parts = found.groupdict()
            if not parts:
                events.append(LogEvent(line, None))
            elif not (address := parse_address(parts["gpu"]) or parse_address(f"{parts['gpu']}.0")):
                continue
            elif message:
                code = int(parts.get("code") or 0)
                events.append(LogEvent(line, address, code, message=message, block=parts.get("block")))
            else:
                events.append(
                    _xid_event(line, address, int(parts.get("xid", OFF_THE_BUS)), parts.get("detail", ""))
                )
        return events


def _xid_event(line: int, address: str, xid: int, detail: str) -> LogEvent:
    change = re.search(r"\bto 0x([0-9a-f]{1,4})\b", detail) if xid == RECOVERY_XID else None
    recovery = int(change[1], 16) if change else None
    return LogEvent(line, address, xid, bool(re.search(r"\bFatal\b", detail)), recovery)


def saved_events(tree: FileTree) -> list[LogEvent]:
    """Return the events in the logs that a snapshot holds."""
    return _events_in("\n".join(tree.text(path) or "" for name in _SAVED_LOGS for path in tree.glob(name)))


@lru_cache(maxsize=1)
def _events_in(log: str) -> list[LogEvent]:
    return LogText(log).events()


class LiveLog:
    """Follows /dev/kmsg from its oldest record. That needs no answer from the driver, and opens no GPU."""

    def __init__(self, device: Path) -> None:
        self.problem: str | None = None
        self.position = -1
        """The sequence number of the last record that was read."""
        self._latest: dict[LogEvent, LogEvent] = {}
        try:
            self._file = open(os.open(device, os.O_RDONLY | os.O_NONBLOCK), "rb", buffering=0)  # noqa: SIM115
        except OSError as error:
            self.problem = f"Xid errors go unseen, since {device} can't be read: {error.strerror}"

    def events(self) -> list[LogEvent]:
        """Return all events so far. Of one that a failing job keeps repeating, only the last is kept."""
        for record in self._new_records():
            header, _, text = record.partition(";")
            priority, self.position = map(int, header.split(",")[:2])
            # Programs can write here too, but never under the kernel's own facility, 0.
            if priority >> 3 == 0 and _DRIVERS.search(text):
                for each in LogText(text).events():
                    kind = replace(each, position=0)
                    self._latest.pop(kind, None)
                    self._latest[kind] = replace(each, position=self.position)
        return list(self._latest.values())

    def _new_records(self) -> Iterator[str]:
        while not self.problem:
            try:
                record = self._file.read(_RECORD_BYTES)
            except BrokenPipeError:
                # The ring buffer has overtaken the reader, which goes on with the oldest record left.
                continue
            if not record:
                return
            # The indented lines that may follow a record describe its device.
            yield from (line for line in record.decode(errors="replace").split("\n") if line[:1].isdigit())

    def close(self) -> None:
        if not self.problem:
            self._file.close()
