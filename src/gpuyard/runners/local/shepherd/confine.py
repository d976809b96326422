"""Keeping a process from other jobs' GPUs without privilege."""

from __future__ import annotations

import ctypes
import os

from gpuyard.runners.local.shepherd.kernel import PR_SET_NO_NEW_PRIVS, checked, libc, prctl, write_file

TYPE_CHECKING = False
if TYPE_CHECKING:
    from gpuyard.runners.local.shepherd.requests import Confinement

_CLONE_NEWNS, _CLONE_NEWUSER = 0x20000, 0x10000000
_LANDLOCK_CREATE, _LANDLOCK_ADD_RULE, _LANDLOCK_RESTRICT = 444, 445, 446
_LANDLOCK_OPEN, _LANDLOCK_RENAME = 0b110, 1 << 13


def confine(plan: Confinement) -> None:
    """Keep this process and its descendants from the device nodes that the plan leaves out."""
    if "mounts" in plan:
        uid, gid = os.geteuid(), os.getegid()
        checked(libc.unshare(_CLONE_NEWNS | (_CLONE_NEWUSER if uid else 0)))
        maps = {"setgroups": "deny", "uid_map": f"{uid} {uid} 1", "gid_map": f"{gid} {gid} 1"}
        for name, text in maps.items() if uid else ():
            write_file(f"/proc/self/{name}", text)
        for call, *words in plan["mounts"]:
            if call == "mount":
                checked(libc.mount(*(os.fsencode(each) if isinstance(each, str) else each for each in words)))
            else:
                getattr(os, call)(*words)
        return
    # Landlock forbids renaming between folders, unless that is named and allowed.
    rights = _LANDLOCK_OPEN | _LANDLOCK_RENAME
    rules = checked(libc.syscall(_LANDLOCK_CREATE, bytes(ctypes.c_uint64(rights)), ctypes.c_size_t(8), 0))
    for path in filter(os.path.exists, plan["allowed"]):
        file = os.open(path, os.O_PATH)
        rule = bytes(ctypes.c_uint64(rights if os.path.isdir(path) else _LANDLOCK_OPEN))
        checked(libc.syscall(_LANDLOCK_ADD_RULE, rules, 1, rule + bytes(ctypes.c_int32(file)), 0))
        os.close(file)
    checked(prctl(PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0))
    checked(libc.syscall(_LANDLOCK_RESTRICT, rules, 0))


def confine_with(job: int, plan: Confinement) -> None:
    """Join the job's namespaces if it has any, since a debugger or MPI can't reach into other ones."""
    try:
        own, theirs = (os.stat(f"/proc/{pid}/ns/mnt").st_ino for pid in ("self", job))
        kinds = ("user", "mnt") if os.geteuid() else ("mnt",)
        files = [os.open(f"/proc/{job}/ns/{kind}", os.O_RDONLY) for kind in kinds]
        if "mounts" in plan and own != theirs:
            for file in files:
                checked(libc.setns(file, 0))
            return
    except OSError:
        pass
    confine(plan)
