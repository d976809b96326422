"""`gpuyard serve` and `gpuyard stop`."""

import os
import sys
from typing import Annotated

import typer

from gpuyard.cli.console import log_to_stderr, say, say_if_pretend
from gpuyard.client.connection import stop_server
from gpuyard.client.embedded import READY
from gpuyard.model.home import Home
from gpuyard.model.settings import pretend_source

_MAX_LOG_BYTES = 10 << 20


def serve(
    slots: Annotated[
        int | None, typer.Option(min=1, metavar="N", help="CPU slots.", show_default="the usable cores")
    ] = None,
    listen: Annotated[
        str | None,
        typer.Option(metavar="HOST:PORT", help="Also serve this loopback address, to holders of a token."),
    ] = None,
    on_demand: Annotated[bool, typer.Option("--on-demand", hidden=True)] = False,
) -> None:
    """Run the server in the foreground. Other commands start one by themselves if there is none.

    Example: gpuyard serve --slots 16
    """
    address = _parse_address(listen) if listen is not None else None
    from gpuyard.server import serve as server

    home, pretend = Home.find(), pretend_source()

    def on_ready() -> None:
        if on_demand:
            _move_output_to_log(home)
        say_if_pretend(pretend)

    log_to_stderr()
    server.serve(server.Options(home, pretend, slots, address, exit_when_idle=on_demand), on_ready)


def _parse_address(text: str) -> tuple[str, int]:
    host, _, port = text.rpartition(":")
    if not host or not (port.isascii() and port.isdigit()) or len(port) > 5 or int(port) > 65535:
        raise typer.BadParameter("give HOST:PORT, such as 127.0.0.1:8750", param_hint="--listen")
    return host.strip("[]"), int(port)


def _move_output_to_log(home: Home) -> None:
    if home.log.exists() and home.log.stat().st_size > _MAX_LOG_BYTES:
        home.log.replace(home.log.with_suffix(".log.1"))
    with home.log.open("ab") as log:
        try:
            os.write(sys.stdout.fileno(), f"\n{READY}\n".encode())
        except BrokenPipeError:
            # The client that started this server has gone, but others may be waiting for it.
            pass
        finally:
            for stream in (sys.stdout, sys.stderr):
                os.dup2(log.fileno(), stream.fileno())


def stop() -> None:
    """End the embedded server. Running jobs go on, and the next server adopts them.

    Example: gpuyard stop
    """
    say("the server has stopped" if stop_server(Home.find()) else "no server is running")
