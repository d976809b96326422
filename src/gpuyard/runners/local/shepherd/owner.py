"""Taking on the rights and the limits of a job's owner."""

from __future__ import annotations

import os
import resource
import signal
from contextlib import contextmanager

from gpuyard.runners.local.shepherd.kernel import PR_SET_PDEATHSIG, prctl, write_file

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Iterator

    from gpuyard.runners.local.shepherd.requests import ShepherdRequest


def _at_most(wanted: int, most: int) -> int:
    return wanted if 0 <= wanted < (most if most != resource.RLIM_INFINITY else 1 << 62) else most


def set_limits(request: ShepherdRequest) -> list[tuple[int, tuple[int, int]]]:
    """Returns each limit that has changed, with its former values."""
    changed = []
    for kind, soft, hard in request["limits"]:
        before = resource.getrlimit(kind)
        hard = _at_most(hard or resource.RLIM_INFINITY, before[1])
        if (limits := (_at_most(soft, hard), hard)) != before:
            changed.append((kind, before))
            resource.setrlimit(kind, limits)
    return changed


def join_cgroups(request: ShepherdRequest, pid: int) -> None:
    for members in request["cgroups"]:
        write_file(members, str(pid))


def drop_privileges(request: ShepherdRequest) -> None:
    """Become the job's owner. Nothing that the owner wrote takes effect before this."""
    os.setsid()
    if request["user"]:
        uid, gid, groups = request["user"]
        os.setgroups(groups)
        os.setresgid(gid, gid, gid)
        os.setresuid(uid, uid, uid)


def enter_job(request: ShepherdRequest, shepherd: int) -> None:
    """Make a child that was just forked a process of the job, which dies with the shepherd."""
    drop_privileges(request)
    prctl(PR_SET_PDEATHSIG, int(signal.SIGKILL), 0, 0, 0)
    if os.getppid() != shepherd:
        os._exit(1)


@contextmanager
def as_owner(request: ShepherdRequest) -> Iterator[None]:
    """Give the shepherd itself the owner's rights, for a few calls."""
    if not (user := request["user"]):
        yield
        return
    own = os.geteuid(), os.getegid(), os.getgroups()
    try:
        os.setgroups(user[2])
        os.setegid(user[1])
        os.seteuid(user[0])
        yield
    finally:
        os.seteuid(own[0])
        os.setegid(own[1])
        os.setgroups(own[2])
