"""Removing a job's container and its scratch folder."""

from __future__ import annotations

import os

from gpuyard.runners.local.shepherd.children import fork, run_out
from gpuyard.runners.local.shepherd.owner import as_owner, drop_privileges, join_cgroups

TYPE_CHECKING = False
if TYPE_CHECKING:
    from gpuyard.runners.local.shepherd.requests import ShepherdRequest

_CLEANUP_S = 30


def clean_up(request: ShepherdRequest, was_killed: bool) -> None:
    if request["cleanup"] and was_killed:
        _run_as_owner(request, request["cleanup"], request["environment"])
    if not (scratch := request["scratch"]):
        return
    # Its owner can change what is in this folder, so it is never entered with privilege.
    try:
        with as_owner(request):
            for name in request["scratch_files"]:
                os.unlink(f"{scratch}/{name}")
            os.rmdir(f"{scratch}/tmp")
            os.rmdir(scratch)
    except OSError:
        script = 'chmod -R u+rwX "$0"; rm -rf "$0"'
        _run_as_owner(request, ["/bin/sh", "-c", script, scratch], {"PATH": "/usr/bin:/bin"})


def _run_as_owner(request: ShepherdRequest, command: list[str], environment: dict[str, str]) -> None:
    try:
        child = fork()
    except OSError:
        # At the process limit, a folder that stays is better than a shepherd that dies.
        return
    if child == 0:
        try:
            join_cgroups(request, os.getpid())
            drop_privileges(request)
            os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
            os.execve(command[0], command, environment)
        finally:
            os._exit(1)
    run_out(child, _CLEANUP_S)
