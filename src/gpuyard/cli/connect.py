"""How commands reach a server."""

from typing import TYPE_CHECKING

from gpuyard.cli.console import say_if_pretend
from gpuyard.client.connection import Connection
from gpuyard.common.errors import RefusedError

if TYPE_CHECKING:
    from gpuyard.deploy.objects import Objects


def connect() -> Connection:
    """Connect to the server that the environment names, and start it if it is a private one."""
    client = Connection.from_environment()
    served = client.request("GET", "/v1/server")["snapshot"]
    say_if_pretend(served or client.snapshot)
    # Should this client have to start the server again, it must be on the same hardware.
    client.snapshot = client.snapshot or served
    return client


def logged_in_cluster() -> "Objects | None":
    """For commands that work on a server's files: the login's cluster, or None if no login is in use."""
    if not (login := Connection.from_environment().login):
        return None
    if not login["cluster"]:
        raise RefusedError("this needs the cluster's kubeconfig; ask whoever ran `gpuyard up`")
    from pathlib import Path

    from gpuyard.deploy.objects import Objects

    return Objects(Path(login["cluster"]["kubeconfig"]))
