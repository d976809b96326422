"""`FileCopies`: copies of the home's files in the database, for a server that takes over on another host.

An entry is an attempt's folder, a submitted folder's archive or a job's steps. It is copied when it is
complete, and another server fetches it when it first needs it. Until `start`, every method does nothing.
"""

import asyncio
import json
import os
import shutil
import time
from collections.abc import Iterator, Sequence
from pathlib import Path

from gpuyard.batch.storage.database import Database
from gpuyard.batch.storage.engine import Row
from gpuyard.common.errors import NotFoundError
from gpuyard.common.units import format_size
from gpuyard.jobs import folders

_PART_BYTES = 1 << 20
_TOUCH_S = 600
_LEFT_BEHIND = ".left-behind"
# By the key of its parts: a file's name in the entry, its time of change, and why it has no parts, if so.
_Listing = dict[str, tuple[str, float, str | None]]


def home_name(folder: Path) -> str:
    return f"{os.uname().nodename}:{folder}"


def check_present(file: Path | str) -> None:
    """Refuse a file that an earlier server had, and could not copy."""
    if os.path.exists(note := f"{file}{_LEFT_BEHIND}"):
        raise NotFoundError(Path(note).read_text())


class FileCopies:
    def __init__(self, database: Database | None = None) -> None:
        self._database = database
        self._root: Path | None = None
        self._touched: dict[Path, float] = {}

    def start(self, root: Path) -> None:
        self._root, self._home = root, home_name(root)

    def drop_outdated(self) -> None:
        """Delete what this home has of entries that another server has changed or deleted since."""
        if not (root := self._root):
            return
        present = [f"{kind}/{name}" for kind in ("spool", "steps") for name in _names_in(root / kind)]
        query = "SELECT entry, files FROM file_copy WHERE entry = ANY(?) AND home != ?"
        for entry, files in self._execute(query, present, self._home):
            path, uncopied = root / entry, [name for name, _, why in json.loads(files).values() if why]
            if not any((path / name).exists() for name in uncopied):
                shutil.rmtree(path) if path.is_dir() else path.unlink()

    async def save(self, path: Path, limit_mib: float = float("inf"), owner: str | None = None) -> None:
        """Make the copy equal to the entry. `owner` is whose files wait in it."""
        for _ in self._saving(path, limit_mib * 2**20, owner):
            await asyncio.sleep(0)

    def save_now(self, path: Path) -> None:
        for _ in self._saving(path, float("inf"), None):
            pass

    def _saving(self, path: Path, room: float, owner: str | None) -> Iterator[None]:
        if not (self._database and self._root and path.exists()):
            return
        entry, listing, small = self._entry(path), _Listing(), list[tuple[str, str, int, bytes]]()
        stored: _Listing = next((json.loads(row["files"]) for row in self._rows("entry = ?", entry)), {})
        files = [(each.name, each) for each in path.iterdir()] if path.is_dir() else [("", path)]
        add = "INSERT INTO file_part VALUES (?, ?, ?, ?) ON CONFLICT (entry, file, position) DO NOTHING"
        for status, name, file in sorted(((each.stat(), n, each) for n, each in files), key=_size):
            key, size = f"{name} {status.st_size}", status.st_size
            if (room := room - size) < 0:
                listing[key] = name, status.st_mtime, self._too_large(path, name, size)
                continue
            listing[key] = name, status.st_mtime, None
            # Only small files are ever rewritten, so a large one of the same size is the same.
            if size <= _PART_BYTES:
                small += [(entry, key, 0, file.read_bytes())] if size else []
            elif key not in stored or stored[key][2]:
                with file.open("rb") as source:
                    for position, data in enumerate(iter(lambda: source.read(_PART_BYTES), b"")):
                        self._execute(add, entry, key, position, data)
                        yield
        has_delivery = any(name in (folders.WAITING, folders.DELIVERED) for name, _ in files)
        with self._database.transaction():
            self._record(entry, listing, owner if has_delivery else None, [key for _, key, _, _ in small])
            self._database.execute_many(add, small)

    def _too_large(self, path: Path, name: str, size: int) -> str:
        job = path.name.partition(".")[0]
        return (
            f"the {name} of job {job} has {format_size(size)}, which is over copy_output_mib, so only the "
            f"server in {self._home} has it; wait until that one leads again, or `gpuyard clean {job}`"
        )

    def _record(
        self, entry: str, listing: _Listing, owner: str | None, rewritten: Sequence[str] = ()
    ) -> None:
        self._execute(
            "INSERT INTO file_copy VALUES (?, ?, ?, ?, ?) ON CONFLICT (entry) DO UPDATE SET home ="
            " excluded.home, files = excluded.files, owner = excluded.owner, used_at = excluded.used_at",
            *(entry, self._home, json.dumps(listing), owner, time.time()),
        )
        kept = [key for key in listing if key not in rewritten]
        self._execute("DELETE FROM file_part WHERE entry = ? AND NOT file = ANY(?)", entry, kept)

    def touch(self, path: Path) -> None:
        """Note that a further job needs the entry."""
        if self._root and (now := time.time()) - self._touched.get(path, 0) > _TOUCH_S:
            if self._rows("entry = ?", entry := self._entry(path)):
                self._execute("UPDATE file_copy SET used_at = ? WHERE entry = ?", now, entry)
            else:
                self.save_now(path)
            self._touched = {each: at for each, at in self._touched.items() if now - at < _TOUCH_S}
            self._touched[path] = now

    def fetch(self, path: Path) -> None:
        """Put the entry in this home, if it is not here and has a copy."""
        if self._root and not path.exists():
            for row in self._rows("entry = ?", self._entry(path)):
                self._write(path, row)

    def fetch_deliveries(self, owner: str) -> None:
        """Fetch every attempt's folder that has files for this user."""
        for row in self._rows("owner = ?", owner):
            if self._root and not (path := self._root / row["entry"]).exists():
                self._write(path, row)

    def _write(self, path: Path, row: Row) -> None:
        partial = path.with_name(f"fetching.{path.name}")
        for key, (name, changed_at, why_not) in json.loads(row["files"]).items():
            (file := partial / name).parent.mkdir(parents=True, exist_ok=True)
            if why_not:
                Path(f"{file}{_LEFT_BEHIND}").write_text(why_not)
                continue
            query = "SELECT data FROM file_part WHERE entry = ? AND file = ? AND position = ?"
            with file.open("wb") as target:
                position = 0
                while parts := self._execute(query, row["entry"], key, position):
                    target.write(parts[0][0])
                    position += 1
            os.utime(file, (changed_at, changed_at) if name else None)
        partial.replace(path)

    def entries_in(self, folder: Path) -> dict[Path, float]:
        """The entries that have a copy, each with the time of its last use."""
        if not (root := self._root):
            return {}
        rows = self._execute(
            "SELECT entry, used_at FROM file_copy WHERE entry > ? AND entry < ? AND files != '{}'",
            *(f"{self._entry(folder)}/", f"{self._entry(folder)}0"),
        )
        return {root / entry: used_at for entry, used_at in rows}

    def has_unfetched_files(self, path: Path) -> bool:
        rows = self._rows("entry = ?", self._entry(path)) if self._root else ()
        names = [name for row in rows for name, _, _ in json.loads(row["files"]).values()]
        return folders.WAITING in names and any(name.startswith("written.") for name in names)

    def delete(self, paths: Sequence[Path], leave_note: bool = False) -> None:
        """With `leave_note`, a server that still has the entries deletes them when it next leads."""
        if not (self._database and self._root and paths):
            return
        with self._database.transaction():
            entries = [self._entry(path) for path in paths]
            self._execute("DELETE FROM file_part WHERE entry = ANY(?)", entries)
            self._execute("DELETE FROM file_copy WHERE entry = ANY(?)", entries)
            for entry in entries if leave_note else ():
                self._record(entry, {}, None)

    def delete_notes(self, before: float) -> None:
        if self._root:
            self._execute("DELETE FROM file_copy WHERE files = '{}' AND used_at < ?", before)

    def _entry(self, path: Path) -> str:
        return os.path.relpath(path, self._root)

    def _rows(self, where: str, value: str) -> Sequence[Row]:
        query = f"SELECT entry, files FROM file_copy WHERE {where} AND files != '{{}}'"
        return self._execute(query, value) if self._root else ()

    def _execute(self, statement: str, *values: object) -> Sequence[Row]:
        assert self._database
        return self._database.execute(statement, *values)


def _size(file: tuple[os.stat_result, str, Path]) -> int:
    return file[0].st_size


def _names_in(folder: Path) -> list[str]:
    return os.listdir(folder) if folder.exists() else []
