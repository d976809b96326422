"""Surveying a host with nothing but its shell, or reading a saved survey."""

import base64
import binascii
import os
import posixpath
import re
import shlex
import subprocess
from collections.abc import Callable, Iterator
from dataclasses import dataclass

from gpuyard.common.errors import CaptureError, HostError
from gpuyard.hardware.interpret import interpret
from gpuyard.hardware.inventory import Inventory
from gpuyard.hardware.snapshot.collect import (
    DEVICE_NODES,
    FILES,
    FOLDERS,
    NAMING_LINKS,
    NVIDIA_TOPO,
    NVIDIA_XML,
    PCI_DEVICES,
    VERSION_FILE,
    collect,
    locate,
    mark_version,
)
from gpuyard.hardware.snapshot.tree import FileTree, MemoryTree, mounted
from gpuyard.hardware.source import open_source, scan
from gpuyard.hardware.vendors.nvidia.nvml_process import failure_report
from gpuyard.hardware.vendors.nvidia.report import is_report, read_report
from gpuyard.hardware.vendors.nvidia.topology import is_matrix
from gpuyard.hosts.scripts import survey_library
from gpuyard.hosts.survey import manifest
from gpuyard.hosts.survey.containerd_configs import runtime_configs
from gpuyard.remote.transport import Transport

Shell = Callable[[str], str]
"""Runs a script on a host and returns what it printed."""

_HEADER = re.compile(rb"\n==> ([^\n]+) <==\n")
_START = "gpuyard-survey"


@dataclass(frozen=True)
class Survey:
    tree: FileTree
    """The host's files where it has them, and the output of commands under facts/."""
    inventory: Inventory
    is_live: bool


def load_survey(source: str) -> Survey:
    found = scan(source)
    return Survey(found.whole, found.inventory, is_live=False)


def load_files(source: str) -> Survey:
    """Load a capture that is too sparse to list the GPUs, such as one of the vGPU types alone."""
    tree = open_source(source)
    nothing = Inventory((), {}, (), (), (), None, None)
    return Survey(mounted(tree, *locate(tree)), nothing, is_live=False)


def survey_host(transport: Transport, runtime_config: str | None = None) -> Survey:
    tree = _collect(transport.run, runtime_config)
    if transport.target.chroot:
        tree.add_file("facts/chroot", b"")
    if (report := tree.text("facts/nvidia-smi")) is not None:
        tree.add_file(NVIDIA_XML, _whole_report(report).encode())
    if is_matrix(matrix := tree.text("facts/nvidia-smi-topo") or ""):
        tree.add_file(NVIDIA_TOPO, matrix.encode())
    mark_version(tree)
    return Survey(tree, interpret(collect(tree)), is_live=True)


def survey_this_machine() -> Survey:
    """Survey this machine without sudo. The GPUs are read through NVML, as `scan` does."""
    found = scan(None)
    tree = _collect(run_here, None)
    for name in (NVIDIA_XML, NVIDIA_TOPO, VERSION_FILE):
        if name in found.snapshot.files:
            tree.add_file(name, found.snapshot.files[name])
    return Survey(tree, found.inventory, is_live=True)


def run_here(script: str) -> str:
    done = subprocess.run(["/bin/sh", "-c", 'eval "$(cat)"'], input=script.encode(), capture_output=True)
    return done.stdout.decode(errors="replace")


def _whole_report(text: str) -> str:
    try:
        read_report(text)
    except CaptureError:
        is_message = text and not is_report(text)
        return failure_report(text.splitlines()[0] if is_message else "nvidia-smi did not answer")
    return text


def _collect(shell: Shell, runtime_config: str | None) -> MemoryTree:
    # These patterns are gpuyard's own, and are there for the shell to expand.
    lists = {
        "links": (f"{PCI_DEVICES}/*", *NAMING_LINKS, *manifest.LINKS),
        "texts": (
            *(each for each in FILES if "/" in each and "uevent" not in each),
            *manifest.TEXTS,
        ),
        "files": (*manifest.FILES, *manifest.NODE_FILES),
        "folders": (*FOLDERS, *manifest.FOLDERS),
        "nodes": (*DEVICE_NODES, *manifest.NODES),
    }
    tree = MemoryTree()
    # Commands come before the nodes, since nvidia-smi creates some of them.
    calls = [
        "commands",
        *(f"{reader} /{pattern}" for reader, patterns in lists.items() for pattern in patterns),
    ]
    asked = {f"/{pattern}" for pattern in manifest.FILES}
    while calls:
        _add_sections(tree, _ask(shell, calls))
        wanted = set(runtime_configs(tree, runtime_config)) - asked
        asked |= wanted
        calls = [shlex.join(["matching", pattern]) for pattern in sorted(wanted) if _is_new(tree, pattern)]
    return tree


def _is_new(tree: MemoryTree, pattern: str) -> bool:
    return not pattern.startswith("/var/lib/rancher/*") and manifest.read(tree, pattern) is None


def _ask(shell: Shell, calls: list[str]) -> bytes:
    body = "\n".join(calls)
    output = shell(
        f"{survey_library()}\necho {_START}\n{{\n{body}\nsection end\n}} 2> /dev/null | base64 -w 4096"
    )
    try:
        data = base64.b64decode(output.rpartition(_START)[2])
    except (binascii.Error, ValueError):
        data = b""
    if not data.endswith(b"==> @end <==\n"):
        raise HostError("its survey came back cut off; it needs a POSIX shell with coreutils, grep and sed")
    return data


def _sections(data: bytes) -> Iterator[tuple[str, bytes]]:
    parts = _HEADER.split(data)
    return zip(map(os.fsdecode, parts[1::2]), parts[2::2], strict=True)


def _add_sections(tree: MemoryTree, data: bytes) -> None:
    for name, body in _sections(data):
        if name == "@links":
            for path, target in re.findall(r" /(\S+) -> (\S+)$", os.fsdecode(body), re.MULTILINE):
                folder, base = posixpath.split(path)
                is_device = folder == PCI_DEVICES
                tree.add_link(
                    f"{tree.resolve(folder)}/{base}", target if is_device else posixpath.basename(target)
                )
        elif name == "@folders":
            for path in os.fsdecode(body).splitlines():
                tree.add_folder(tree.resolve(path))
        elif name == "@nodes":
            for path in os.fsdecode(body).splitlines():
                tree.add_file(tree.resolve(path), b"")
        elif name.startswith("@file "):
            tree.add_file(tree.resolve(name.removeprefix("@file ")), base64.b64decode(body))
        elif name.startswith("/") and body.strip():
            tree.add_file(tree.resolve(name), body)
