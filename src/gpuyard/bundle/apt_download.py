"""Downloading packages for other hosts with this machine's apt, in a folder of its own and without root."""

import getpass
import io
import shutil
import subprocess
import tarfile
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory

from gpuyard.bundle.contents import GO_ARCHITECTURES
from gpuyard.bundle.download import read_document
from gpuyard.catalog.systems import System
from gpuyard.common.errors import GpuyardError, RefusedError
from gpuyard.common.text import redacted

_WITHOUT = "or give --no-packages if the hosts have mirrors"
_COMPONENTS = {
    "debian": "main contrib non-free non-free-firmware",
    "ubuntu": "main restricted universe multiverse",
}


@dataclass(frozen=True)
class PackageRequest:
    """What one host would install."""

    system: System
    architecture: str
    words: tuple[str, ...]
    settings: tuple[tuple[str, str], ...]
    """The path and the content of each file that gpuyard would put in /etc/apt."""
    keys: tuple[tuple[str, str], ...]
    """The path and the URL of each signing key that those name."""


def check_apt(system: System) -> None:
    if system.id not in _COMPONENTS:
        raise RefusedError(
            f"a bundle can hold packages only for Debian and Ubuntu; for {system}, give --no-packages"
        )
    if not shutil.which("apt-get"):
        raise RefusedError(f"gathering packages needs apt; run this on Debian or Ubuntu, {_WITHOUT}")
    if not _keyring(system).exists():
        raise RefusedError(
            f"checking the packages of {system} needs {_keyring(system)}; "
            f"run this on {system.id.title()}, {_WITHOUT}"
        )


def download_packages(request: PackageRequest, archive_url: str | None, folder: Path) -> None:
    """Put the packages in `folder`, with all that they depend on, even what every host has."""
    with TemporaryDirectory(prefix="gpuyard-apt-") as name:
        root = Path(name)
        files = {
            path: text.replace("signed-by=", f"signed-by={root}").encode() for path, text in request.settings
        }
        files |= {path: _signing_key(url) for path, url in request.keys}
        files["/etc/apt/sources.list"] = _own_sources(request, archive_url).encode()
        files["/apt.conf"] = _apt_settings(root, folder, GO_ARCHITECTURES[request.architecture]).encode()
        for path, data in files.items():
            (root / path[1:]).parent.mkdir(parents=True, exist_ok=True)
            (root / path[1:]).write_bytes(data)
        for each in (root / "lists/partial", root / "etc/apt/preferences.d", folder / "partial"):
            each.mkdir(parents=True, exist_ok=True)
        _apt(root, request, ["update", "--error-on=any"], "check this machine's network, and [mirrors]")
        install = ["install", "--download-only", "--no-install-recommends", "--", *request.words]
        _apt(root, request, install, "pin what the repositories have, or upgrade the hosts' kernel")


def _keyring(system: System) -> Path:
    return Path(f"/usr/share/keyrings/{system.id}-archive-keyring.gpg")


def _own_sources(request: PackageRequest, archive_url: str | None) -> str:
    system, suite = request.system, request.system.codename
    if system.id == "debian":
        root = (archive_url or "https://deb.debian.org/debian").rstrip("/")
        security = f"{root}-security"
    else:
        is_port = request.architecture != "x86_64"
        default = "http://ports.ubuntu.com/ubuntu-ports" if is_port else "http://archive.ubuntu.com/ubuntu"
        root = security = (archive_url or default).rstrip("/")
    suites = [(root, suite), (root, f"{suite}-updates"), (security, f"{suite}-security")]
    return "".join(
        f"deb [signed-by={_keyring(system)}] {url} {name} {_COMPONENTS[system.id]}\n" for url, name in suites
    )


def _apt_settings(root: Path, archives: Path, architecture: str) -> str:
    """These are read after the machine's own, so that its proxy stays and its hooks go."""
    settings: Mapping[str, object] = {
        "Dir::Etc": root / "etc/apt",
        "Dir::Etc::sourcelist": "sources.list",
        "Dir::Etc::sourceparts": "sources.list.d",
        "Dir::State": root,
        "Dir::State::lists": root / "lists",
        "Dir::State::status": "/dev/null",
        "Dir::Cache": root,
        "Dir::Cache::archives": archives,
        "Dir::Cache::pkgcache": "pkgcache.bin",
        "Dir::Log": root,
        "APT::Architecture": architecture,
        "APT::Architectures::": architecture,
        "APT::Default-Release": "",
        "APT::Sandbox::User": getpass.getuser(),
        "Acquire::Languages": "none",
        "Acquire::Retries": 3,
        "Debug::NoLocking": "true",
    }
    cleared = "".join(f"#clear {name};\n" for name in ("APT::Update", "APT::Architectures", "DPkg"))
    return cleared + "".join(f'{key} "{value}";\n' for key, value in settings.items())


def _signing_key(url: str) -> bytes:
    data = read_document(url)
    if not url.endswith(".deb"):
        return data
    done = subprocess.run(["dpkg-deb", "--fsys-tarfile", "-"], input=data, capture_output=True, check=False)
    if not done.returncode:
        with tarfile.open(fileobj=io.BytesIO(done.stdout)) as archive:
            for entry in archive:
                if entry.name.endswith("keyring.gpg") and (key := archive.extractfile(entry)):
                    return key.read()
    raise GpuyardError(f"{redacted(url)} holds no signing key; check the mirror that it came from")


def _apt(root: Path, request: PackageRequest, arguments: Sequence[str], remedy: str) -> None:
    command = ["apt-get", "-q", "-y", "--config-file", str(root / "apt.conf"), *arguments]
    done = subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True, text=True, check=False)
    if done.returncode:
        unmet = done.stdout.partition("unmet dependencies:\n")[2]
        lines = f"{unmet}{done.stderr}".strip().splitlines()[-8:]
        raise GpuyardError(
            "\n".join(
                [f"apt can't download the packages for {request.system}; {remedy}", *map(redacted, lines)]
            )
        )
