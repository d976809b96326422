"""How commands reach a server."""

from gpuyard.cli.console import say_if_pretend
from gpuyard.client.connection import Client
from gpuyard.model.errors import GpuyardError
from gpuyard.model.settings import SNAPSHOT_VARIABLE
from gpuyard.model.text import printable


def connect(to_submit: bool = False) -> Client:
    """A client of the server that the environment names. It is started if it is the embedded one."""
    client = Client.from_environment()
    served = client.request("GET", "/v1/server")["snapshot"]
    if to_submit and client.snapshot and printable(client.snapshot) != served:
        raise GpuyardError(
            f"the server uses {served or 'the real machine'}, and {SNAPSHOT_VARIABLE} names "
            f"{client.snapshot}; unset it, or end the server with `gpuyard stop`"
        )
    say_if_pretend(served or client.snapshot)
    # Should this client have to start the server again, it must be on the same hardware.
    client.snapshot = client.snapshot or served
    return client
