"""`gpuyard backup`, `gpuyard restore` and `gpuyard move-database`."""

import shutil
import sys
import tempfile
from pathlib import Path
from typing import Annotated

import typer

from gpuyard.cli.connect import logged_in_cluster
from gpuyard.cli.console import say
from gpuyard.cli.server import database_url
from gpuyard.common.errors import GpuyardError, RefusedError
from gpuyard.common.files import replace_file
from gpuyard.common.retry import Retrier
from gpuyard.common.text import counted
from gpuyard.jobs.home import Home

_STREAM = Path("-")
_RESTORE_S = 600


def backup(file: Annotated[Path, typer.Argument(help="A new file, or - for standard output.")]) -> None:
    """Copy the queue, history, usage, tokens and config.toml while the server runs. Output is left out.

    Example: gpuyard backup jobs-monday.db
    """
    from gpuyard.batch.storage.backups import back_up
    from gpuyard.batch.storage.database import address_of

    home = Home.find()
    if file != _STREAM and file.exists():
        raise RefusedError(f"{file} exists; choose another name")
    if cluster := logged_in_cluster():
        from gpuyard.deploy import backups

        backups.back_up(cluster, None if file == _STREAM else file)
        return
    # It holds waiting jobs' environments, so it is private from its first byte.
    with tempfile.TemporaryDirectory(dir=home.path if file == _STREAM else file.parent) as folder:
        (copy := Path(folder, "jobs.db")).touch(0o600)
        back_up(home, copy)
        if file == _STREAM:
            with copy.open("rb") as whole:
                shutil.copyfileobj(whole, sys.stdout.buffer)
        else:
            copy.replace(file)
            say(f"{address_of(home.database) or home.database} is copied to {file}")


def restore(
    file: Annotated[
        typer.FileBinaryRead, typer.Argument(help="What `backup` wrote, or - for standard input.")
    ],
    keep_tokens: Annotated[
        bool,
        typer.Option(
            "--keep-tokens", help="Accept the backup's tokens too, even any that were revoked since."
        ),
    ] = False,
) -> None:
    """Put a backup in place of the job database at the next start, or on PostgreSQL now. The old one stays.

    Example: gpuyard restore jobs-monday.db
    """
    from gpuyard.batch.storage.backups import stage
    from gpuyard.batch.storage.database import address_of

    if cluster := logged_in_cluster():
        from gpuyard.deploy import backups

        backups.restore(cluster, file, keep_tokens, say)
        return
    home = Home.find()
    home.prepare()
    has_server = home.has_server()
    with tempfile.TemporaryDirectory(dir=home.path) as folder:
        (copy := Path(folder, "jobs.db")).touch(0o600)
        with copy.open("wb") as whole:
            shutil.copyfileobj(file, whole)
        held, config = stage(home, copy, keep_tokens)
    if has_server and address_of(home.database):
        _await_restore(home)
        say("the server has restored the backup")
    else:
        say(
            "the backup takes effect when the server next starts"
            + (", so restart it now" if has_server else "")
        )
    if config is not None:
        _restore_config(home, config)
    if not keep_tokens:
        say("only the tokens that are valid here now stay valid; --keep-tokens accepts the backup's too")
    if held:
        say(f"{counted(held, 'unfinished job')} may have run since, so will be held; see `qrls -u '*'`")


def move_database(
    url: Annotated[
        str, typer.Argument(help="An empty PostgreSQL database. Give its password in PGPASSWORD.")
    ],
) -> None:
    """Move the job database from SQLite to PostgreSQL, with the server stopped. Running jobs go on.

    Example: gpuyard move-database postgresql://gpuyard@db.example.com/gpuyard
    """
    from gpuyard.batch.config.server import load_config
    from gpuyard.batch.storage.moving import move_to_postgresql, moved_file
    from gpuyard.server.listeners import lock_home

    home, url = Home.find(), database_url(url, "URL")
    with lock_home(home):
        count = move_to_postgresql(home, url, load_config(home.config).copy_output_mib)
    if count is None:
        say(f"this server uses {url} already")
    else:
        say(f"{url} has {counted(count, 'job')}, and this server uses it from now on")
        say(f"delete {moved_file(home)} once all is well, since it holds the environments of jobs")


def _await_restore(home: Home) -> None:
    from gpuyard.batch.storage.backups import refused_backup

    if not Retrier(_RESTORE_S, longest_pause_s=0.5).until(lambda: not home.restored.exists()):
        raise GpuyardError(f"the server has not taken {home.restored} yet; see its log")
    if refused_backup(home).exists():
        raise GpuyardError(
            "the backup could not be restored, and the database is as before; see the server's log"
        )


def _restore_config(home: Home, config: bytes) -> None:
    """Settings that are there may be newer than the backup's, so they are never replaced."""
    if home.config.exists() and home.config.read_bytes() == config:
        return
    is_missing = not home.config.exists() and not home.config.is_symlink()
    target = home.config if is_missing else home.path / "config.toml.from-backup"
    target.parent.mkdir(exist_ok=True)
    target.touch(0o600)
    replace_file(target, config)
    say(
        f"{target} is restored"
        if is_missing
        else f"{home.config} stays; the backup's differs, and is now {target}"
    )
