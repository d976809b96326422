"""The administrator's kubeconfig for a cluster that gpuyard has formed."""

import errno
import os
import socket
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

import yaml

from gpuyard.common.errors import GpuyardError, HostError
from gpuyard.common.files import replace_file
from gpuyard.spec.schema import ClusterSpec

ON_HOST = "/etc/kubernetes/admin.conf"

_MARK = "# Written by `gpuyard up`, which replaces it. It gives full control of the cluster.\n"
_CONNECT_TIMEOUT_S = 5


def kubeconfig_path(spec: ClusterSpec) -> Path:
    if spec.kubernetes.kubeconfig:
        return Path(spec.kubernetes.kubeconfig)
    config = os.environ.get("XDG_CONFIG_HOME") or os.path.expanduser("~/.config")
    return Path(config, "gpuyard/clusters", spec.name, "kubeconfig")


def cluster_kubeconfig(spec: ClusterSpec) -> Path | None:
    """Return the kubeconfig of the cluster that the spec's hosts are in, if there is one."""
    path = kubeconfig_path(spec)
    if spec.kubernetes.control_plane:
        return path if path.exists() else None
    return path if spec.kubernetes.kubeconfig else None


def stored_text(path: Path) -> str | None:
    try:
        return path.read_text(errors="replace")
    except FileNotFoundError:
        return None
    except OSError as error:
        raise GpuyardError(f"{path}: {error.strerror}; check kubernetes.kubeconfig") from error


def is_someone_elses(path: Path) -> bool:
    return not (stored_text(path) or _MARK).startswith(_MARK)


def for_server(admin_config: str, name: str, server: str) -> str:
    """Make a kubeconfig from a host's. Only its keys are taken, since a kubeconfig can also name commands."""
    try:
        source = yaml.safe_load(admin_config)
        authority = {
            "certificate-authority-data": source["clusters"][0]["cluster"]["certificate-authority-data"]
        }
        keys = {
            key: source["users"][0]["user"][key] for key in ("client-certificate-data", "client-key-data")
        }
    except (yaml.YAMLError, LookupError, TypeError) as error:
        raise HostError(
            f"{ON_HOST} is damaged; `kubeadm init phase kubeconfig admin` makes it anew"
        ) from error
    config = {
        "apiVersion": "v1",
        "kind": "Config",
        "clusters": [{"name": name, "cluster": {"server": f"https://{server}", **authority}}],
        "users": [{"name": f"{name}-admin", "user": keys}],
        "contexts": [{"name": name, "context": {"cluster": name, "user": f"{name}-admin"}}],
        "current-context": name,
    }
    return _MARK + yaml.safe_dump(config, sort_keys=False)


def save(path: Path, text: str) -> None:
    if stored_text(path) != text:
        path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        previous = os.umask(0o077)
        try:
            with suppress(FileNotFoundError):
                path.chmod(0o600)
            replace_file(path, text.encode())
        finally:
            os.umask(previous)


def forget_cluster(spec: ClusterSpec) -> None:
    """Delete the kubeconfig, if gpuyard wrote it."""
    if not is_someone_elses(path := kubeconfig_path(spec)):
        path.unlink(missing_ok=True)


def can_reach(servers: Sequence[str]) -> bool:
    """Whether packets get to the port of any `name:port`. Nothing has to listen there yet."""
    return any(_connect(server) in (0, errno.ECONNREFUSED) for server in servers)


def is_listening(server: str) -> bool:
    return _connect(server) == 0


def _connect(server: str) -> int | None:
    name, _, port = server.rpartition(":")
    try:
        socket.create_connection((name.strip("[]"), int(port)), _CONNECT_TIMEOUT_S).close()
    except OSError as error:
        return error.errno
    return 0
