"""Finding the folders that all hosts share. It only reads.

Equal names, devices or inodes prove nothing, because hosts that were cloned from one image have those too.
"""

import posixpath
import re
import shlex
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from gpuyard.common.errors import HostLostError
from gpuyard.common.parallel import in_parallel
from gpuyard.common.text import listed
from gpuyard.deploy.site import HOSTS_AT_ONCE, Host
from gpuyard.jobs.folders import is_below

_NETWORK_TYPES = (
    *("autofs", "beegfs", "ceph", "cifs", "gpfs", "lustre", "nfs", "nfs4", "panfs", "smb3", "wekafs"),
    *("fuse.ceph-fuse", "fuse.daos", "fuse.glusterfs", "fuse.juicefs"),
)
# These would hide a part of a job's image, or show a job the host's own files.
_SYSTEM_FOLDER = re.compile(
    r"/+(opt|var|srv|misc|net|nix|snap)?"
    r"|/+(s?bin|boot|dev|efi|etc|gpuyard(-kit)?|lib\w*|proc|root|run|sys|tmp|usr)(/.*)?"
    r"|/+var/(cache|lib|lock|log|run|spool|tmp)(/.*)?"
)
_READ_MOUNTS = """\
# systemd mounts these on their first use.
grep ' - autofs systemd-1 ' /proc/self/mountinfo | while read -r _ _ _ _ point _; do
    case $point in /proc/*|/boot*|/efi) ;; *) timeout -s KILL 15 ls -d "$point/." > /dev/null 2>&1 ;; esac
done
sed 's/^/mount /' /proc/self/mountinfo
sed 's/^/export /' /var/lib/nfs/etab 2> /dev/null || :
"""
_LOCK_S = 60
_LOCKED = 75


class SharedFolder(NamedTuple):
    path: str
    is_read_only: bool = False


class _Mount(NamedTuple):
    kind: str
    source: str
    root: str
    is_read_only: bool

    @property
    def origin(self) -> tuple[str, str]:
        return self.source.rstrip("/"), self.root


class HostMounts(NamedTuple):
    mounts: dict[str, _Mount]
    exports: set[str]


class Sharing(NamedTuple):
    folders: list[SharedFolder]
    lacking: dict[str, list[str]]
    """For each folder that only some hosts share, the others."""

    @property
    def notes(self) -> list[str]:
        return [
            f"jobs don't get {path}, which is not shared by {listed(nodes[:5])}; mount it there, or list it "
            "in shared_folders under [queue]"
            for path, nodes in self.lacking.items()
        ]


def is_system_folder(path: str) -> bool:
    return bool(_SYSTEM_FOLDER.fullmatch(posixpath.normpath(path)))


def parse_mounts(text: str) -> HostMounts:
    found = HostMounts({}, set())
    for first, *fields in filter(None, map(str.split, text.splitlines())):
        if first == "export" and fields:
            found.exports.add(_unescaped(fields[0]))
        elif first == "mount" and "-" in fields:
            kind, source = fields[fields.index("-") + 1 :][:2]
            # Of several mounts on one folder, the last is the one that shows.
            mount = _Mount(kind, _unescaped(source), _unescaped(fields[3]), "ro" in fields[5].split(","))
            found.mounts[_unescaped(fields[4])] = mount
    return found


def _unescaped(path: str) -> str:
    return re.sub(r"\\([0-7]{3})", lambda found: chr(int(found[1], 8)), path)


def find_sharing(hosts: Sequence[Host]) -> Sharing | None:
    """Hosts that do not answer have no say. Return None if none does."""

    def read(host: Host) -> HostMounts | None:
        try:
            return parse_mounts(host.transport.run(_READ_MOUNTS, 120))
        except HostLostError:
            return None

    readings = dict(zip(hosts, in_parallel(read, hosts, HOSTS_AT_ONCE), strict=True))
    if not (seen := {host.node: each for host, each in readings.items() if each}):
        return None
    over_network = network_sharing(seen)
    bound = _bound_everywhere(seen)
    proven = _share_locks([host for host in hosts if host.node in seen], [each.path for each in bound])
    folders = [*over_network.folders, *(each for each in bound if each.path in proven)]
    return Sharing(sorted(folders), over_network.lacking)


def network_sharing(seen: Mapping[str, HostMounts]) -> Sharing:
    """A folder is shared if every host mounts it from the same source, or is that source."""
    sharing = Sharing([], {})
    candidates = {
        path: mount
        for host in seen.values()
        for path, mount in host.mounts.items()
        if mount.kind in _NETWORK_TYPES and mount.source != "systemd-1" and _may_be_given(path)
    }
    for path in sorted(candidates):
        # What an automounter has mounted below its folder comes and goes.
        if any(
            above != path and is_below(path, above) and candidates[above].kind == "autofs"
            for above in candidates
        ):
            continue
        own = {node: host.mounts.get(path) for node, host in seen.items()}
        clients = {node: each for node, each in own.items() if each and each.kind in _NETWORK_TYPES}
        origins = [each.origin for each in clients.values()]
        usual = max(origins, key=origins.count)
        lacking = [node for node in seen if node not in clients or clients[node].origin != usual]
        if len(lacking) == 1 and lacking[0] not in clients and _serves(seen[lacking[0]], path, usual[0]):
            lacking = []
        if lacking:
            sharing.lacking[path] = lacking
        else:
            sharing.folders.append(SharedFolder(path, any(each.is_read_only for each in clients.values())))
    return sharing


def _serves(host: HostMounts, path: str, source: str) -> bool:
    exported = source.rpartition(":")[2]
    is_bound = path in host.mounts and host.mounts[path].root == exported
    return (exported == path or is_bound) and any(is_below(exported, each) for each in host.exports)


def _may_be_given(path: str) -> bool:
    return not is_system_folder(path) and ":" not in path and path.isprintable()


def _bound_everywhere(seen: Mapping[str, HostMounts]) -> list[SharedFolder]:
    """The same bind mount on every host, as hosts have that are containers of one machine."""
    first, *others = seen.values()
    return [
        SharedFolder(path, mount.is_read_only)
        for path, mount in first.mounts.items()
        if others
        and mount.root != "/"
        and mount.kind not in _NETWORK_TYPES
        and _may_be_given(path)
        and all(host.mounts.get(path) == mount for host in others)
    ]


def _share_locks(hosts: Sequence[Host], paths: Sequence[str]) -> set[str]:
    """The folders on which the other hosts run into a lock that the first holds."""
    if not paths:
        return set()
    (first, *others), words = hosts, shlex.join(paths)
    hold = f"""for path in {words}; do
    [ ! -d "$path" ] || (flock -s -w 5 9 && {{ sleep {_LOCK_S} > /dev/null 2>&1 & echo $!; }}) 9< "$path" || :
done"""
    test = f"""for path in {words}; do
    [ ! -d "$path" ] || (flock -x -w 1 -E {_LOCKED} 9) 9< "$path" || [ $? != {_LOCKED} ] ||
        printf '%s\\n' "$path"
done"""
    holders = [word for word in first.transport.run(hold).split() if word.isdecimal()]
    try:
        answers = in_parallel(lambda host: host.transport.run(test).splitlines(), others, HOSTS_AT_ONCE)
    finally:
        first.transport.run(f"kill {' '.join(holders)} 2> /dev/null || :")
    return set(paths).intersection(*answers)
