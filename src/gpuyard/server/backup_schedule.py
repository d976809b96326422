"""The backups that a server takes by itself."""

import asyncio
import logging
import os
import shutil
import sys
import time
from collections.abc import Callable
from pathlib import Path

from gpuyard.batch.config.server import Config
from gpuyard.common.environment import HOME_VARIABLE
from gpuyard.common.errors import GpuyardError
from gpuyard.jobs.home import Home
from gpuyard.scheduler.policy import HOUR_S

log = logging.getLogger(__name__)

_SHARED_HOURS = 24
_CHECK_S, _RETRY_S = 60, 600
_PATTERN = "gpuyard-????????T??????Z.db"


class BackupSchedule:
    def __init__(self, home: Home, config: Callable[[], Config]) -> None:
        self._home, self._config = home, config

    @property
    def _interval_s(self) -> float:
        hours = self._config().backup_hours
        return HOUR_S * (_SHARED_HOURS * self._home.is_shared if hours is None else hours)

    @property
    def _folder(self) -> Path:
        return self._home.path / self._config().backup_folder

    def _backups(self) -> list[Path]:
        return sorted(self._folder.glob(_PATTERN))

    async def follow(self) -> None:
        while True:
            await asyncio.sleep(min(self._interval_s or _CHECK_S, _CHECK_S))
            try:
                latest = max((each.stat().st_mtime for each in self._backups()), default=0)
                if 0 < self._interval_s <= time.time() - latest:
                    await self._back_up()
            except (GpuyardError, OSError) as error:
                log.error("no backup was made: %s", error)
                await asyncio.sleep(min(self._interval_s, _RETRY_S))

    async def _back_up(self) -> None:
        home, folder = self._home, self._folder
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        sizes = [each.stat().st_size for each in (home.database, *self._backups()[-1:]) if each.exists()]
        # The queue must not stop for the sake of its backups.
        if shutil.disk_usage(folder).free < 2 * max(sizes, default=0):
            raise GpuyardError(f"{folder} is nearly full; free some space, or set backup_folder")
        target = folder / time.strftime("gpuyard-%Y%m%dT%H%M%SZ.db", time.gmtime())
        # A process of its own, since to copy a million rows would slow the server down.
        process = await asyncio.create_subprocess_exec(
            *(sys.executable, "-P", "-m", "gpuyard", "backup", target),
            env={**os.environ, HOME_VARIABLE: "" if home.is_system else str(home.path)},
            stdin=asyncio.subprocess.DEVNULL,
            stderr=asyncio.subprocess.PIPE,
        )
        _, said = await process.communicate()
        if process.returncode:
            last_line = os.fsdecode(said).strip().rpartition("\n")[2].removeprefix("gpuyard: ")
            raise GpuyardError(last_line or f"`gpuyard backup` ended with status {process.returncode}")
        log.info("made the backup %s", target)
        for old in self._backups()[: -self._config().keep_backups]:
            old.unlink()
