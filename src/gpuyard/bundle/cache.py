"""The folder in which downloads and built images are kept. Deleting it loses nothing."""

import hashlib
import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory

from gpuyard.common.errors import GpuyardError


def cache_folder() -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "gpuyard")


def sha256_of(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


@contextmanager
def writing(path: Path) -> Iterator[Path]:
    """Give a path in a scratch folder, which takes the place of `path` if the block succeeds."""
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with TemporaryDirectory(prefix=".partial-", dir=path.parent) as scratch:
            yield (partial := Path(scratch, path.name))
            partial.replace(path)
    except OSError as error:
        is_cache = path.is_relative_to(cache_folder())
        remedy = "make room, or set XDG_CACHE_HOME to another folder" if is_cache else "choose another place"
        raise GpuyardError(f"can't write {path}: {error.strerror}; {remedy}") from error


def cached(name: str, write: Callable[[Path], object]) -> Path:
    """Return a file of the cache, which `write` makes if it is not there."""
    path = cache_folder() / name
    if not path.exists():
        with writing(path) as partial:
            write(partial)
    return path
