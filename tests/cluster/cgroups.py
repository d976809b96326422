"""The cgroups of a test host. They are children of this process's own, so that its limits still hold."""

import os
from contextlib import suppress
from pathlib import Path

from tests.support.waiting import until

_MOUNT_FLAGS = {"rw", "nosuid", "nodev", "noexec", "relatime"}


def missing_cgroups():
    if Path("/sys/fs/cgroup/devices").is_dir() and Path("/sys/fs/cgroup/unified").is_dir():
        return None
    return "needs cgroup v1 beside v2: boot with systemd.unified_cgroup_hierarchy=0"


def _hierarchies():
    """Each one's mount point, type and controllers."""
    for line in Path("/proc/mounts").read_text().splitlines():
        _, place, kind, options, *_ = line.split()
        if kind in ("cgroup", "cgroup2") and Path(place).parent == Path("/sys/fs/cgroup"):
            own = [each for each in options.split(",") if each not in _MOUNT_FLAGS]
            yield Path(place), kind, own if kind == "cgroup" else []


def make_cgroups(folder, name):
    """Writes the two lists that boot.sh reads."""
    rows = [line.split(":", 2) for line in Path("/proc/self/cgroup").read_text().splitlines()]
    made, mounts = [], []
    for place, kind, options in _hierarchies():
        own = next(path for _, key, path in rows if key.partition(",")[0] in (options or [""]))
        made.append(place / own.lstrip("/") / name)
        is_named = any(option.startswith("name=") for option in options)
        mounts.append(f"{place.name} {kind} {','.join(['none' if is_named else 'rw', *options])}")
    (folder / "cgroups").write_text("".join(f"{cgroup}\n" for cgroup in made))
    (folder / "hierarchies").write_text("".join(f"{mount}\n" for mount in mounts))
    for cgroup in made:
        cgroup.mkdir()
        for limit in ("cpuset.cpus", "cpuset.mems"):
            if (cgroup / "tasks").exists() and (cgroup / limit).exists():
                (cgroup / limit).write_text((cgroup.parent / limit).read_text())


def end_cgroups(folder):
    """Kills what runs in them, and removes them."""
    listing = folder / "cgroups"
    cgroups = [*map(Path, listing.read_text().splitlines())] if listing.exists() else []
    for cgroup in cgroups:
        if (cgroup / "cgroup.kill").exists():
            (cgroup / "cgroup.kill").write_text("1")
    until(lambda: all([_remove(cgroup) for cgroup in cgroups]))  # noqa: C419
    listing.unlink(missing_ok=True)


def _remove(cgroup):
    for folder, _, _ in os.walk(cgroup, topdown=False):
        # The kernel ends no process that is frozen in a v1 hierarchy.
        with suppress(OSError), open(f"{folder}/freezer.state", "r+") as state:
            state.write("THAWED")
        with suppress(OSError):
            os.rmdir(folder)
    return not cgroup.exists()
