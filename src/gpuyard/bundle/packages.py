"""A package set: a tar archive of a flat apt repository, with any installers that the spec names by URL."""

import hashlib
import re
import subprocess
import tarfile
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from fnmatch import fnmatchcase
from functools import cache, cached_property
from pathlib import Path

from gpuyard.bundle.cache import sha256_of
from gpuyard.bundle.oci import add_bytes, add_file
from gpuyard.common.errors import GpuyardError

INDEX = "Packages"
INSTALLER_PREFIX = "installer-"
"""An installer's name in the set is this, and its checksum."""


@dataclass(frozen=True)
class PackageSet:
    archive: Path
    index: str
    installers: frozenset[str]
    """Their checksums."""

    @cached_property
    def name(self) -> str:
        return hashlib.sha256(" ".join([self.index, *sorted(self.installers)]).encode()).hexdigest()[:16]

    def offers(self, word: str) -> bool:
        """Say whether it has a package for one of apt's words, `NAME` or `NAME=VERSIONS`."""
        name, _, wanted = word.partition("=")
        return any(fnmatchcase(version, wanted or "*") for version in self._versions.get(name.lower(), ()))

    @cached_property
    def _versions(self) -> dict[str, list[str]]:
        found: dict[str, list[str]] = {}
        for stanza in filter(None, self.index.split("\n\n")):
            fields = dict(re.findall(r"^(Package|Version|Provides): (.*)", stanza, re.MULTILINE))
            provided = [each.split()[0] for each in fields.get("Provides", "").split(",") if each]
            for name in (fields["Package"], *provided):
                found.setdefault(name, []).append(fields["Version"])
        return found


@cache
def read_package_set(archive: Path) -> PackageSet:
    with tarfile.open(archive) as opened:
        index = opened.extractfile(INDEX)
        assert index is not None
        names = (name for name in opened.getnames() if name.startswith(INSTALLER_PREFIX))
        installers = frozenset(name.removeprefix(INSTALLER_PREFIX) for name in names)
        return PackageSet(archive, index.read().decode(errors="replace"), installers)


def write_package_set(folder: Path, archive: Path) -> None:
    """Make a set of the packages and the installers in a folder."""
    # apt would take the `%3a` with which it saves an epoch for an escape.
    packages = {file.name.replace("%", "_"): file for file in sorted(folder.glob("*.deb"))}
    installers = {file.name: file for file in sorted(folder.glob(f"{INSTALLER_PREFIX}*"))}
    with ThreadPoolExecutor() as pool, tarfile.open(archive, "w") as opened:
        add_bytes(opened, INDEX, b"\n".join(pool.map(_stanza, packages, packages.values())))
        for name, file in (packages | installers).items():
            add_file(opened, name, file)


def _stanza(name: str, package: Path) -> bytes:
    done = subprocess.run(["dpkg-deb", "--field", package], capture_output=True, check=False)
    if done.returncode:
        raise GpuyardError(f"dpkg-deb can't read {package.name}; check the mirror that it came from")
    place = f"Filename: ./{name}\nSize: {package.stat().st_size}\nSHA256: {sha256_of(package)}\n"
    return done.stdout.rstrip(b"\n") + f"\n{place}".encode()
