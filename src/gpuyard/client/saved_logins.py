"""The file in which `gpuyard login` and `gpuyard up` keep their servers and tokens. Every command reads it.

{"version": 1, "current": URL, "logins": {URL: {"token", "user", "certificate", "cluster"}}}

`certificate` is the server's own, or null if the system's authorities vouch for it. `cluster` is set by `up`.
"""

import os

from gpuyard.common import quick_json
from gpuyard.common.errors import GpuyardError
from gpuyard.common.json_types import Json

VERSION = 1


def logins_file() -> str:
    return os.path.join(
        os.environ.get("XDG_CONFIG_HOME") or os.path.expanduser("~/.config"), "gpuyard/logins.json"
    )


def read_logins() -> Json:
    path = logins_file()
    # After `su`, HOME can be another user's, which must not stop commands from using this machine's server.
    if not os.path.exists(path):
        return {"version": VERSION, "current": None, "logins": {}}
    try:
        with open(path, "rb") as file:
            status, data = os.fstat(file.fileno()), file.read()
    except OSError as error:
        raise GpuyardError(f"can't read {path}: {error.strerror}; make it yours, or delete it") from error
    # Whoever can write the file chooses where a job's environment is sent.
    if status.st_uid != os.geteuid():
        raise GpuyardError(f"{path} belongs to another user; set HOME to your own")
    if status.st_mode & 0o077:
        raise GpuyardError(f"other users can use the tokens in {path}; `chmod 600` it")
    try:
        saved: Json = quick_json.loads(data.decode("utf-8-sig").strip())
        if saved["version"] > VERSION:
            raise GpuyardError(f"{path} is from a newer gpuyard; upgrade this one")
        if saved["current"] not in (None, *saved["logins"]) or not all(
            map(_is_whole, saved["logins"].values())
        ):
            raise ValueError("a login is incomplete")
    except (ValueError, LookupError, TypeError, AttributeError, RecursionError) as error:
        raise GpuyardError(f"{path} is damaged; delete it, and log in again") from error
    return saved


def _is_whole(login: Json) -> bool:
    return (
        isinstance(login["token"], str)
        and isinstance(login["user"], str)
        and isinstance(login["certificate"], str | None)
        and isinstance(login["cluster"], dict | None)
    )
