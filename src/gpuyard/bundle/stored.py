"""A bundle as it is stored: a manifest and the files that it lists, in a folder or in a tar archive."""

import gzip
import hashlib
import lzma
import platform
import posixpath
import shutil
import tarfile
import zlib
from collections.abc import Callable, Iterable, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from itertools import islice
from pathlib import Path
from typing import IO
from urllib.parse import quote

from pydantic import BaseModel

from gpuyard import __version__
from gpuyard.bundle.cache import cache_folder, sha256_of, writing
from gpuyard.bundle.contents import HELM, PROGRAMS, Bundle, Contents, HostKind, PackageSets
from gpuyard.bundle.oci import add_bytes, add_file
from gpuyard.common.errors import GpuyardError, RefusedError
from gpuyard.common.files import MAX_TEXT_BYTES, parsing_record

FORMAT_VERSION = 1
MANIFEST = "manifest.json"

_MANIFEST_CHECKSUM = f"{MANIFEST}.sha256"
_REMEDY = "copy it again, or make a new one with `gpuyard bundle`"


class Manifest(BaseModel):
    version: int = FORMAT_VERSION
    gpuyard: str = __version__
    contents: Contents
    architectures: tuple[str, ...]
    packages: tuple[HostKind, ...] | None
    files: dict[str, str]
    """The SHA-256 of each file, by its path in the bundle."""


def _path(architecture: str, kind: str, name: str) -> str:
    return f"{quote(architecture, safe='')}/{kind}/{quote(name, safe='')}"


class StoredBundle(Bundle):
    """A bundle whose files are in a folder, and have been verified."""

    def __init__(self, folder: Path, manifest: Manifest) -> None:
        self._folder, self._files = folder, manifest.files
        self.contents, self.architectures = manifest.contents, manifest.architectures
        if manifest.packages is not None:
            self.packages = {
                kind: self._file(kind.architecture, "packages", f"{kind.system}.tar")
                for kind in manifest.packages
            }

    def program(self, name: str, architecture: str) -> Path:
        return self._file(architecture, "programs", name)

    def image(self, name: str, architecture: str) -> Path:
        return self._file(architecture, "images", f"{name}.tar")

    def _file(self, architecture: str, kind: str, name: str) -> Path:
        if (path := _path(architecture, kind, name)) not in self._files:
            raise RefusedError(f"the bundle has no {name} for {architecture}; make one with `gpuyard bundle`")
        return self._folder / path


def bundle_files(
    source: Bundle, architectures: Iterable[str], packages: PackageSets | None
) -> tuple[dict[str, bytes], dict[str, Path]]:
    """Return the manifest with its checksum, and the files that it lists, each by its path in the bundle."""
    architectures = tuple(sorted(architectures))
    files = {_path(platform.machine(), "programs", HELM): source.helm()}
    for each in architectures:
        files |= {_path(each, "programs", name): source.program(name, each) for name in PROGRAMS}
        for name in source.contents.images:
            files[_path(each, "images", f"{name}.tar")] = source.image(name, each)
    for kind, archive in (packages or {}).items():
        files[_path(kind.architecture, "packages", f"{kind.system}.tar")] = archive
    manifest = Manifest(
        contents=source.contents,
        architectures=architectures,
        packages=None if packages is None else tuple(packages),
        files=_checksums(files),
    )
    text = manifest.model_dump_json(indent=1).encode()
    checksum = f"{hashlib.sha256(text).hexdigest()}  {MANIFEST}\n".encode()
    return {MANIFEST: text, _MANIFEST_CHECKSUM: checksum}, files


def write_bundle(
    path: Path, source: Bundle, architectures: Iterable[str], packages: PackageSets | None
) -> None:
    texts, files = bundle_files(source, architectures, packages)
    with writing(path) as partial, tarfile.open(partial, "w") as archive:
        for name, text in texts.items():
            add_bytes(archive, name, text)
        for name, file in files.items():
            add_file(archive, name, file, _mode(name))


def is_bundle(path: Path) -> bool:
    """Say whether a file begins as `write_bundle` begins one."""
    with suppress(OSError, tarfile.TarError), tarfile.open(path, "r:") as archive:
        return [entry.name for entry in islice(archive, 2)] == [MANIFEST, _MANIFEST_CHECKSUM]
    return False


def open_bundle(path: Path) -> StoredBundle:
    """Verify a bundle. An archive is unpacked into the cache."""
    try:
        if path.is_dir():
            folder = path.resolve()
            manifest = _read_manifest(path, lambda name: (path / name).open("rb"))
        else:
            folder, manifest = _unpack(path)
        found = _checksums({name: folder / name for name in manifest.files if (folder / name).is_file()})
    except OSError as error:
        raise GpuyardError(f"{path}: {error.strerror or error}; check the path of the bundle") from error
    for name, checksum in manifest.files.items():
        if found.get(name) != checksum:
            fault = "has the wrong checksum" if name in found else "is missing"
            raise RefusedError(f"{path} is damaged: {name} {fault}; {_REMEDY}")
    return StoredBundle(folder, manifest)


def _checksums(files: Mapping[str, Path]) -> dict[str, str]:
    with ThreadPoolExecutor() as pool:
        return dict(zip(files, pool.map(sha256_of, files.values()), strict=True))


def _mode(name: str) -> int:
    return 0o755 if "/programs/" in name else 0o644


def _read_manifest(path: Path, open_file: Callable[[str], IO[bytes]]) -> Manifest:
    try:
        with open_file(MANIFEST) as file, open_file(_MANIFEST_CHECKSUM) as checksum:
            text, expected = file.read(MAX_TEXT_BYTES), checksum.read(64)
    except (FileNotFoundError, KeyError) as error:
        raise RefusedError(f"{path} is not a bundle; make one with `gpuyard bundle`") from error
    if hashlib.sha256(text).hexdigest().encode() != expected:
        raise RefusedError(f"{path} is damaged: {MANIFEST} has the wrong checksum; {_REMEDY}")
    with parsing_record(text.decode(errors="replace"), path, FORMAT_VERSION, _REMEDY) as stored:
        manifest = Manifest.model_validate(stored)
        if any({"", ".", ".."} & set(name.split("/")) for name in manifest.files):
            raise ValueError("a path leads out of the bundle")
    # The chart comes from this gpuyard, and the image that it starts from the bundle.
    if manifest.gpuyard != __version__:
        raise RefusedError(
            f"{path} holds gpuyard {manifest.gpuyard}, and this is {__version__}; "
            "use that version, or make a new bundle with `gpuyard bundle`"
        )
    return manifest


def _unpack(path: Path) -> tuple[Path, Manifest]:
    try:
        if not tarfile.is_tarfile(path):
            raise RefusedError(f"{path} is not a bundle; make one with `gpuyard bundle`")
        with tarfile.open(path) as archive:
            members = {posixpath.normpath(each.name): each for each in archive if each.isfile()}

            def open_member(name: str) -> IO[bytes]:
                file = archive.extractfile(members[name])
                assert file is not None
                return file

            manifest = _read_manifest(path, open_member)
            identity = hashlib.sha256(manifest.model_dump_json().encode()).hexdigest()
            folder = cache_folder() / "unpacked" / identity[:16]
            if missing := sorted(manifest.files.keys() - members.keys()):
                raise RefusedError(f"{path} is damaged: {missing[0]} is missing; {_REMEDY}")
            for name in filter(manifest.files.__contains__, members):
                with writing(folder / name) as partial, partial.open("wb") as copy:
                    shutil.copyfileobj(open_member(name), copy, 1 << 20)
                    partial.chmod(_mode(name))
    except (tarfile.TarError, EOFError, zlib.error, gzip.BadGzipFile, lzma.LZMAError) as error:
        raise RefusedError(f"{path} is damaged or cut short; {_REMEDY}") from error
    return folder, manifest
