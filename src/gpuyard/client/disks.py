"""Whether a folder of this machine can be the one that a cluster has under the same path."""

import os

from gpuyard.jobs.home import LOCAL_FILE_SYSTEMS


def is_only_here(folder: str) -> bool:
    """True for a folder on this machine's own disk, such as a laptop's /home."""
    if not os.path.isdir(folder):
        return False
    with open("/proc/self/mountinfo", "rb") as file:
        return is_private(os.path.realpath(folder), os.fsdecode(file.read()), _exports())


def is_private(folder: str, mountinfo: str, exports: list[str]) -> bool:
    nearest, root, kind = "", "/", ""
    for fields in map(str.split, mountinfo.splitlines()):
        if _holds(point := _unescaped(fields[4]), folder) and len(point) >= len(nearest):
            nearest, root, kind = point, fields[3], fields[fields.index("-") + 1]
    # A bind mount can be another container's too. Btrfs shows each subvolume as one.
    is_bound = root != "/" and nearest != "/" and kind != "btrfs"
    return kind in LOCAL_FILE_SYSTEMS and not is_bound and not any(_holds(each, folder) for each in exports)


def _exports() -> list[str]:
    """The folders that this machine serves over NFS."""
    try:
        with open("/var/lib/nfs/etab", "rb") as file:
            return [_unescaped(os.fsdecode(line.split()[0])) for line in file if line.strip()]
    except OSError:
        return []


def _holds(above: str, folder: str) -> bool:
    return f"{folder}/".startswith(above.rstrip("/") + "/")


def _unescaped(path: str) -> str:
    return path.replace("\\040", " ")
