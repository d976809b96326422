"""Saving a survey as a snapshot to share, without host names, serial numbers, processes or secrets."""

import posixpath
import re
from collections.abc import Callable
from fnmatch import fnmatchcase
from pathlib import Path

from gpuyard.common.errors import CaptureError
from gpuyard.common.files import replace_file
from gpuyard.common.paths import AGENT_UNIT
from gpuyard.hardware.snapshot.archive import write_archive
from gpuyard.hardware.snapshot.collect import collect, locate, mark_version
from gpuyard.hardware.snapshot.tree import FileTree, mounted
from gpuyard.hardware.vendors.nvidia.report import essential_elements
from gpuyard.hosts.survey import manifest, redaction
from gpuyard.hosts.survey.containerd_configs import runtime_configs

_KERNEL_ARGUMENT = re.compile(
    r"(?<![^\s\"])(?:\w*iommu|vfio|pci=|nouveau|nvidia|modprobe\.|module\.|lockdown)[^\s\"]*"
)
_LEFT_OUT = (
    *("facts/host-name", "facts/holders", "facts/images", "facts/nvidia-smi-topo"),
    "proc/sys/kernel/random/boot_id",
)


def _kernel_arguments(text: str) -> str:
    return " ".join(_KERNEL_ARGUMENT.findall(text))


def _kernel_log(text: str) -> str:
    kept = (
        line
        for line in text.splitlines()
        if not re.search(r"(?i)serial number|apparmor|audit|Comm:|command line", line)
    )
    return re.sub(r"pid=[^,]*,( name=[^,]*,)?", "", "\n".join(kept))


def _report(text: str) -> str:
    try:
        return essential_elements(text)
    except CaptureError:
        return ""


# The first pattern that matches a file counts.
_SCRUBBERS: dict[str, Callable[[str], str]] = {
    "proc/cmdline": _kernel_arguments,
    "proc/version": lambda text: text.partition(" (")[0],
    "facts/grubby": _kernel_arguments,
    "facts/kernel-log": _kernel_log,
    "dmesg*": _kernel_log,
    "facts/nvidia-smi": _report,
    f"etc/systemd/system/{AGENT_UNIT}": lambda text: re.sub(r'--node "[^"]*"', "--node %l", text),
    "facts/daemons/*": lambda text: re.sub(r"(?m)^node=.*\n", "", text),
    "facts/repositories": redaction.without_mirrors,
    "etc/cdi/*": redaction.cdi_spec,
    "run/cdi/*": redaction.cdi_spec,
    "etc/nvidia-container-runtime/*": redaction.toolkit_config,
    "etc/containerd/*": redaction.containerd_config,
    "*.tmpl": redaction.rancher_template,
    manifest.K0S_DROP_IN[1:]: redaction.containerd_config,
    "*gpuyard*": redaction.without_mirrors,
    "etc/apt/*.sources": redaction.apt_stanzas,
    "etc/apt/*": redaction.apt_lines,
    "etc/crio/*": redaction.crio_config,
    "*.toml": redaction.containerd_config,
}


def _containerd_file(pattern: str) -> Callable[[str], str]:
    return redaction.rancher_template if pattern.endswith(".tmpl") else redaction.containerd_config


def save_snapshot(tree: FileTree, file: Path, runtime_config: str | None = None) -> None:
    """Write a snapshot that only its owner can read, since some of its sources are for root alone."""
    replace_file(file, snapshot_bytes(tree, file.name, runtime_config))
    file.chmod(0o600)


def snapshot_bytes(tree: FileTree, file_name: str, runtime_config: str | None = None) -> bytes:
    saved = collect(tree)
    tree = mounted(tree, *locate(tree))
    patterns = (*manifest.TEXTS, *manifest.FILES, *manifest.CAPTURED, "facts/*", "facts/daemons/*")
    # containerd's files can have any name and place, so they come last and replace what was made of them.
    configs = {pattern: _containerd_file(pattern) for pattern in runtime_configs(tree, runtime_config)}
    for pattern, known in (*dict.fromkeys(patterns).items(), *configs.items()):
        for path in manifest.matches(tree, pattern):
            if path not in _LEFT_OUT and (data := manifest.read(tree, path)) is not None:
                by_name = (each for name, each in _SCRUBBERS.items() if fnmatchcase(path, name))
                scrub = known or next(by_name, redaction.without_credentials)
                saved.add_file(
                    path, scrub(data.decode(errors="surrogateescape")).encode(errors="surrogateescape")
                )
    for pattern in manifest.LINKS:
        for path in manifest.matches(tree, pattern):
            saved.add_link(path, posixpath.basename(tree.link_at(path) or "") or "unknown")
    for patterns, add in (
        (manifest.FOLDERS, saved.add_folder),
        (manifest.NODES, lambda path: saved.add_file(path, b"")),
    ):
        for pattern in patterns:
            for path in manifest.matches(tree, pattern):
                add(path)
    mark_version(saved)
    return write_archive(saved, file_name)
