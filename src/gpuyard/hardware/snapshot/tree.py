"""File trees whose symbolic links are followed only within the tree.

Paths are relative and use `/`; the root is the empty string.
"""

import fnmatch
import os
import posixpath
import re
import stat
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Iterator
from functools import lru_cache
from pathlib import Path

import webencodings

from gpuyard.common.errors import CaptureError

MAX_FILE_BYTES = 16 << 20
TERMINAL_CODES = re.compile(r"\x1b\[[0-9;?]*[A-Za-z]")
_MAX_PATH_STEPS = 256
# A live sysfs gives its files a greater size, so none of them is read for this.
_MAX_LINK_BYTES = 256

LinkSeen = Callable[[str, str], None]


def decode(data: bytes) -> str:
    """Decode text as UTF-8, or as its byte order mark says, and drop the mark."""
    return data.decode() if data.isascii() else str(webencodings.decode(data, "utf-8")[0])


def child_of(folder: str, name: str) -> str:
    """Join a path in a tree. A scan does this thousands of times, for which posixpath is too slow."""
    return f"{folder}/{name}" if folder else name


def matching(names: Collection[str], pattern: str) -> list[str]:
    if "*" in pattern or "?" in pattern or "[" in pattern:
        return sorted(filter(_compiled(pattern).match, names))
    return [pattern] if pattern in names else []


@lru_cache(maxsize=512)
def _compiled(pattern: str) -> re.Pattern[str]:
    return re.compile(fnmatch.translate(pattern))


class FileTree(ABC):
    """A tree of files, folders and links. Subclasses handle only real paths, which pass through no link."""

    @abstractmethod
    def link_at(self, real: str) -> str | None:
        """Return the target, if this is a symbolic link."""

    @abstractmethod
    def names_at(self, real: str) -> list[str] | None:
        """Return the entries, if this is a folder."""

    @abstractmethod
    def bytes_at(self, real: str) -> bytes | None:
        """Return the content, if this is a regular file that can be read."""

    def resolve(self, path: str, start: str = "", seen: LinkSeen | None = None) -> str:
        """Return the real path of `path`, taken from the real folder `start`. It need not exist."""
        real = start
        pending = path.split("/")[::-1]
        for _ in range(_MAX_PATH_STEPS):
            if not pending:
                return real
            name = pending.pop()
            if name in ("", "."):
                continue
            if name == "..":
                if not real:
                    raise points_outside(posixpath.join(start, path))
                real = real.rpartition("/")[0]
                continue
            candidate = f"{real}/{name}" if real else name
            target = self.link_at(candidate)
            if target is None:
                real = candidate
                continue
            if target.startswith("/"):
                raise points_outside(candidate)
            if seen:
                seen(candidate, target)
            pending += target.split("/")[::-1]
        raise CaptureError(f"{posixpath.join(start, path)} leads in a circle; save the snapshot again")

    def glob(self, pattern: str, start: str = "", seen: LinkSeen | None = None) -> Iterator[str]:
        """Yield the entries that match. Their folders are resolved; they themselves may be links."""
        first, _, rest = pattern.partition("/")
        for name in matching(self.names_at(start) or (), first):
            if rest:
                yield from self.glob(rest, self.resolve(name, start, seen), seen)
            else:
                yield child_of(start, name)

    def names(self, path: str) -> list[str]:
        return sorted(self.names_at(self.resolve(path)) or ())

    def is_folder(self, path: str) -> bool:
        return self.names_at(self.resolve(path)) is not None

    def text(self, path: str, start: str = "") -> str | None:
        data = self.bytes_at(self.resolve(path, start))
        # tar pads sysfs files, which all claim to be a page long, with NULs.
        return None if data is None else decode(data).rstrip("\0").strip()

    def link_name(self, path: str, start: str = "") -> str | None:
        """Return the last part of a link's target, which is how sysfs names a driver or a group."""
        folder, _, name = path.rpartition("/")
        target = self.link_at(child_of(self.resolve(folder, start) if folder else start, name))
        return target.rstrip("/").rpartition("/")[2] if target else None


def points_outside(path: str) -> CaptureError:
    return CaptureError(f"{path} points outside the snapshot; save one with `gpuyard snapshot`")


class MemoryTree(FileTree):
    def __init__(self) -> None:
        self.files: dict[str, bytes] = {}
        self.links: dict[str, str] = {}
        self.folders: dict[str, set[str]] = {"": set()}
        self._resolved: dict[tuple[str, str], str] = {}

    def resolve(self, path: str, start: str = "", seen: LinkSeen | None = None) -> str:
        if seen:
            return super().resolve(path, start, seen)
        # Most paths are one name, and no link.
        if "/" not in path and path.strip(".") and (plain := child_of(start, path)) not in self.links:
            return plain
        if (path, start) not in self._resolved:
            self._resolved[path, start] = super().resolve(path, start)
        return self._resolved[path, start]

    def add_file(self, path: str, data: bytes) -> None:
        self._enter(path)
        self.files[path] = data

    def add_link(self, path: str, target: str) -> None:
        self._enter(path)
        self.links[path] = target
        self._resolved.clear()

    def add_folder(self, path: str) -> None:
        self._enter(path)
        self.folders.setdefault(path, set())

    def _enter(self, path: str) -> None:
        while path:
            path, _, name = path.rpartition("/")
            if path in self.folders:
                self.folders[path].add(name)
                return
            self.folders[path] = {name}

    def link_at(self, real: str) -> str | None:
        return self.links.get(real)

    def names_at(self, real: str) -> list[str] | None:
        return list(self.folders[real]) if real in self.folders else None

    def bytes_at(self, real: str) -> bytes | None:
        return self.files.get(real)


class FolderTree(FileTree):
    def __init__(self, root: Path) -> None:
        self._root = root.resolve()

    def link_at(self, real: str) -> str | None:
        path = f"{self._root}/{real}"
        try:
            if not stat.S_ISLNK((status := os.lstat(path)).st_mode):
                return self._link_in_file(real) if 0 < status.st_size < _MAX_LINK_BYTES else None
            target = os.readlink(path)
        except (OSError, ValueError):
            return None
        if target.startswith("/") and Path(os.path.normpath(target)).is_relative_to(self._root):
            return os.path.relpath(target, os.path.dirname(path))
        return target

    def _link_in_file(self, real: str) -> str | None:
        """Where links can't be made, git and unzip write each as a file that holds its target."""
        data = self.bytes_at(real) or b""
        return os.fsdecode(data) if data.startswith(b"../") and b"\n" not in data else None

    def names_at(self, real: str) -> list[str] | None:
        try:
            return os.listdir(f"{self._root}/{real}")
        except OSError:
            return None

    def bytes_at(self, real: str) -> bytes | None:
        path = self._root / real
        try:
            if not stat.S_ISREG(path.lstat().st_mode):
                return None
            with path.open("rb") as file:
                data = file.read(MAX_FILE_BYTES + 1)
        except OSError:
            # sysfs answers with an error for a fact that the device or this user can't have.
            return None
        if len(data) > MAX_FILE_BYTES:
            raise oversized(real)
        return data


def oversized(name: str) -> CaptureError:
    return CaptureError(
        f"{name} is larger than the limit of {MAX_FILE_BYTES >> 20} MiB; is it the right file?"
    )


class MountedTree(FileTree):
    """The folder `source` of another tree, seen at `mount` in an otherwise empty one."""

    def __init__(self, inner: FileTree, source: str, mount: str) -> None:
        self._inner, self._source, self._mount = inner, source, mount
        self._above = MemoryTree()
        self._above.add_folder(mount)

    def _inside(self, real: str) -> str | None:
        if self._mount and not f"{real}/".startswith(f"{self._mount}/"):
            return None
        return posixpath.join(self._source, real[len(self._mount) :].lstrip("/")).rstrip("/")

    def link_at(self, real: str) -> str | None:
        inside = self._inside(real)
        return self._inner.link_at(inside) if inside else None

    def names_at(self, real: str) -> list[str] | None:
        inside = self._inside(real)
        return self._above.names_at(real) if inside is None else self._inner.names_at(inside)

    def bytes_at(self, real: str) -> bytes | None:
        inside = self._inside(real)
        return self._inner.bytes_at(inside) if inside else None


def mounted(tree: FileTree, source: str, mount: str) -> FileTree:
    return MountedTree(tree, source, mount) if source or mount else tree
