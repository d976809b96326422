"""Reduces a host's config files to the settings that gpuyard reads, for snapshots and for a plan's diffs.

A secret can stand under any key, in a comment, or in an address, so nothing is kept unless it is listed here.
"""

import hashlib
import re
import tomllib
from collections.abc import Mapping
from functools import lru_cache, partial
from typing import Any

import tomlkit

from gpuyard.common.text import redacted
from gpuyard.hosts.survey.containerd import CRI_TABLES, Settings, generator_mark
from gpuyard.hosts.survey.crio import CRIO_MONITOR_KEYS

HIDDEN = "***"
DEBIAN_ARCHIVE = re.compile(r"/debian(-security)?(\.list)?/?(?=\s|$)")
APT_LINE = re.compile(r"(?m)^[ \t]*deb[ \t]+(?:\[[^]\n]*][ \t]+)?(\S+)[ \t]+(\S+)((?:[ \t]+[\w-]+)+)")
APT_STANZA = re.compile(r"(?m)(?:^.*\S.*\n?)+")
ADDS_NVIDIA = re.compile(r'template "base"|ExtraRuntimes|runtimes\.\W?nvidia')
"""What a template of k3s has if the config that comes of it gets NVIDIA's runtime."""

# The keys that are read: None for a value, a table's own keys for a table, and `*` for a table of any name.
_Keys = Mapping[str, Any]
_RUNC_OPTIONS = (
    *("BinaryName", "SystemdCgroup", "Root", "ShimCgroup", "NoPivotRoot", "NoNewKeyring", "IoUid", "IoGid"),
    *("CriuPath", "CriuImagePath", "CriuWorkPath"),
)
_RUNTIME: _Keys = {
    **dict.fromkeys(("runtime_type", "base_runtime_spec", "cgroup_writable", "snapshotter")),
    "options": dict.fromkeys(_RUNC_OPTIONS),
}
_CRI: _Keys = {
    **dict.fromkeys(("enable_cdi", "cdi_spec_dirs", "restrict_oom_score_adj", "disable_apparmor")),
    "sandbox_image": None,
    "pinned_images": {"sandbox": None},
    "cni": dict.fromkeys(("bin_dir", "bin_dirs")),
    "containerd": {"default_runtime_name": None, "snapshotter": None, "runtimes": {"*": _RUNTIME}},
}
_CONTAINERD: _Keys = {
    **dict.fromkeys(("version", "imports", "disabled_plugins")),
    "grpc": {"address": None},
    "plugins": {
        **dict.fromkeys(CRI_TABLES.values(), _CRI),
        "io.containerd.server.v1.grpc": {"address": None},
    },
}
_CRIO_RUNTIME: _Keys = dict.fromkeys(("runtime_path", *CRIO_MONITOR_KEYS))
_CRIO: _Keys = {"crio": {"runtime": {"default_runtime": None, "runtimes": {"*": _CRIO_RUNTIME}}}}
_TOOLKIT: _Keys = {
    "accept-nvidia-visible-devices-envvar-when-unprivileged": None,
    "accept-nvidia-visible-devices-as-volume-mounts": None,
    "nvidia-container-runtime": {"runtimes": None},
}
_VENDOR_ADDRESS = re.compile(
    r"https?://(developer\.download\.nvidia\.com|nvidia\.github\.io|repo\.radeon\.com)/"
)


def _kept(table: Settings, keys: _Keys) -> Settings:
    """Keep the values of `keys`. Other keys keep only their names, since which tables a file has is read."""
    kept: Settings = {}
    for key, value in table.items():
        inner = keys.get(key, keys.get("*"))
        if isinstance(value, dict):
            kept[key] = _kept(value, inner) if inner else {}
        else:
            kept[key] = value if (key in keys and inner is None) or not value else HIDDEN
    return kept


def _toml(text: str, keys: _Keys) -> str:
    try:
        return tomlkit.dumps(_kept(tomllib.loads(text.removeprefix("\ufeff")), keys))
    except (ValueError, RecursionError) as error:
        # The file stays invalid, in the same line.
        line = re.search(r"at line ([0-9]+)", str(error))
        return "\n" * (int(line[1]) - 1 if line else 0) + f"{HIDDEN}\n"


crio_config = partial(_toml, keys=_CRIO)
toolkit_config = partial(_toml, keys=_TOOLKIT)


# Hosts of one pool have the same config, and writing TOML is slow.
@lru_cache(maxsize=64)
def containerd_config(text: str) -> str:
    mark = generator_mark(text)
    return (f"{mark}\n" if mark else "") + _toml(text, _CONTAINERD)


def rancher_template(text: str) -> str:
    """Of a template with Go's actions, which is not TOML, keep only whether it adds NVIDIA's runtime."""
    if "{{" not in text:
        return containerd_config(text)
    return "".join(f"{{{{/* {each} */}}}}\n" for each in (HIDDEN, *ADDS_NVIDIA.findall(text)[:1]))


def cdi_spec(text: str) -> str:
    read = r"""kind["']?: *["']?nvidia\.com/gpu\b|\.so\.[0-9]+\.[0-9.]+|MIG-[0-9a-f-]+"""
    return "".join(f"{each}\n" for each in dict.fromkeys(re.findall(read, text)))


def apt_lines(text: str) -> str:
    """Keep the entries for Debian's archive, without the server's address and the options."""
    entries = ((DEBIAN_ARCHIVE.search(uri), suite, rest) for uri, suite, rest in APT_LINE.findall(text))
    return "".join(f"deb {HIDDEN}{uri[0]} {suite}{rest}\n" for uri, suite, rest in entries if uri)


def stanza_fields(stanza: str) -> tuple[str, ...]:
    """Return the addresses, suites and components of an entry in a `.sources` file."""
    fields = {key.lower(): value for key, value in re.findall(r"(?m)^(\w+):(.*)", stanza)}
    return tuple(fields.get(key, "").strip() for key in ("uris", "suites", "components"))


def apt_stanzas(text: str) -> str:
    return "\n".join(
        f"URIs: {HIDDEN}{archive[0]}\nSuites: {suites}\nComponents: {components}\n"
        for uris, suites, components in map(stanza_fields, APT_STANZA.findall(text))
        if (archive := DEBIAN_ARCHIVE.search(uris))
    )


def without_credentials(text: str) -> str:
    """Mask the logins in one of gpuyard's own files. They come from the addresses of the spec's mirrors."""
    text = re.sub(r"(?m)^(machine \S+ login ).*", r"\1*** password ***", redacted(text))
    return re.sub(r"(?m)^((?:username|password)=).*", r'\1"***"', text)


def without_mirrors(text: str) -> str:
    """Replace each mirror's address, whose path may hold a token, by a digest that can still be compared."""

    def digest(address: re.Match[str]) -> str:
        if _VENDOR_ADDRESS.match(address[0]):
            return address[0]
        return f"mirror-{hashlib.sha256(address[0].rstrip('/').encode(errors='replace')).hexdigest()[:12]}"

    return re.sub(
        r"""https?://[^\s"'\\]+|(?<=^machine )\S*/\S+""", digest, without_credentials(text), flags=re.M
    )
