"""The folder that holds a server's state, and the lock that says a server is running."""

from __future__ import annotations

import os
import stat

from gpuyard.common.environment import HOME_VARIABLE, pretend_source, user_state_folder
from gpuyard.common.errors import GpuyardError

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable, Iterator
    from pathlib import Path

LOCAL_FILE_SYSTEMS = frozenset(
    {"bcachefs", "btrfs", "ext2", "ext3", "ext4", "f2fs", "overlay", "tmpfs", "xfs", "zfs"}
)
SHARED_CONFIG = "/etc/gpuyard/config.toml"
RELAY_ADDRESS = b"\0gpuyard-relay-"
"""A client of the socket whose own address begins with this speaks for a job, and not as its own user."""
_SOCKET = "server.sock"
_SYSTEM_FOLDER = "/var/lib/gpuyard/batch"
_SYSTEM_SOCKET = f"/run/gpuyard/{_SOCKET}"


def _path(text: str) -> Path:
    from pathlib import Path  # It is slow to import, and a client whose server runs does not need it.

    return Path(text)


class _Entry:
    """The path of a file or folder in the home."""

    def __init__(self, name: str) -> None:
        self._name = name

    def __get__(self, home: Home, _: object) -> Path:
        return home.path / self._name


class Home:
    database = _Entry("jobs.db")
    restored = _Entry("restored.db")
    log = _Entry("server.log")
    server_lock = _Entry("server.lock")
    start_lock = _Entry("start.lock")
    spool = _Entry("spool")
    folders = _Entry("folders")

    def __init__(self, path: str | Path) -> None:
        self._folder = os.fspath(path)
        self._config, self._socket = os.path.join(path, "config.toml"), os.path.join(path, _SOCKET)
        self.is_system = False
        self.is_shared = False
        """Jobs run as whoever submitted them."""

    @property
    def path(self) -> Path:
        return _path(self._folder)

    @property
    def config(self) -> Path:
        return _path(self._config)

    @property
    def socket(self) -> Path:
        return _path(self._socket)

    @classmethod
    def find(cls) -> Home:
        """The home that a client uses. The system service keeps its socket file while it restarts."""
        is_served = not os.environ.get(HOME_VARIABLE) and os.path.exists(_SYSTEM_SOCKET)
        return cls.system() if is_served else cls.private()

    @classmethod
    def system(cls) -> Home:
        home = cls(_SYSTEM_FOLDER)
        home._socket, home.is_system = _SYSTEM_SOCKET, True
        home.share()
        return home

    @classmethod
    def private(cls) -> Home:
        if explicit := os.environ.get(HOME_VARIABLE):
            return cls(os.path.abspath(os.path.expanduser(explicit)))
        path = _default_path()
        if source := pretend_source():
            import zlib

            # Jobs for pretend GPUs and jobs for real ones must never meet in one queue.
            path += f"-pretend-{zlib.crc32(os.fsencode(source)):08x}"
        return cls(path)

    def share(self) -> None:
        """Serve many users, with the machine's settings."""
        self._config, self.is_shared = SHARED_CONFIG, True

    def prepare(self) -> None:
        """Create the folder, or check that nobody else can change the one that is there."""
        try:
            self.path.mkdir(mode=0o700, parents=True, exist_ok=True)
            status = self.path.stat()
            if {status.st_uid, self.path.lstat().st_uid} - {os.geteuid()}:
                raise self._unusable("belongs to another user")
            mode = stat.S_IMODE(status.st_mode)
            # A folder that has other uses keeps its mode: the files in it are private anyway.
            if mode != 0o700 and not mode & stat.S_ISVTX and set(self.path.iterdir()) <= {self.config}:
                self.path.chmod(0o700)
            elif mode & (stat.S_IWGRP | stat.S_IWOTH):
                raise self._unusable("can be written by other users")
        except OSError as error:
            raise self._unusable(f"can't be used: {error.strerror}") from error

    def _unusable(self, why: str) -> GpuyardError:
        return GpuyardError(f"{self.path} {why}; set {HOME_VARIABLE} to a private folder on a local disk")

    def at_socket(self, bind_or_connect: Callable[[str], None]) -> None:
        """Call it with a name for the socket that fits the kernel's 108 bytes, however long its path is."""
        folder = os.open(os.path.dirname(self._socket), os.O_PATH | os.O_DIRECTORY)
        try:
            bind_or_connect(f"/proc/self/fd/{folder}/{_SOCKET}")
        finally:
            os.close(folder)

    def has_server(self) -> bool:
        """Whether a server holds the lock. The server must not call this: closing the file drops its lock."""
        try:
            with self.server_lock.open("rb") as lock:
                os.lockf(lock.fileno(), os.F_TEST, 0)
        except (FileNotFoundError, NotADirectoryError):
            return False
        except (BlockingIOError, PermissionError):
            return True
        return False


def _default_path() -> str:
    """A folder on a local disk. SQLite's write-ahead log is unsafe on NFS, where home folders often are."""
    if os.path.isabs(state := user_state_folder()):
        existing = next(filter(os.path.exists, _upwards(os.path.dirname(state))))
        if os.stat(existing).st_uid == os.geteuid() and _is_local(existing):
            return os.path.join(state, os.uname().nodename)
    return f"/var/tmp/gpuyard-{os.geteuid()}"


def _is_local(path: str) -> bool:
    with open("/proc/self/mounts", "rb") as file:
        mounts = [line.split() for line in os.fsdecode(file.read()).splitlines()]
    types = {mount[1].replace("\\040", " "): mount[2] for mount in mounts}
    found = (types[folder] for folder in _upwards(os.path.realpath(path)) if folder in types)
    return next(found, None) in LOCAL_FILE_SYSTEMS


def _upwards(folder: str) -> Iterator[str]:
    """The folder, and then each that holds it."""
    yield folder
    while folder != (folder := os.path.dirname(folder)):
        yield folder
