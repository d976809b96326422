"""`gpuyard dashboard`."""

import os
import signal
import threading
from collections.abc import Callable
from contextlib import ExitStack, suppress
from functools import partial
from typing import Annotated

import typer

from gpuyard.cli.connect import connect
from gpuyard.cli.console import say
from gpuyard.client.connection import Connection
from gpuyard.common.environment import SERVER_VARIABLE
from gpuyard.common.errors import GpuyardError


def dashboard(
    port: Annotated[
        int, typer.Option(min=0, max=65535, metavar="N", help="The loopback port.", show_default="a free one")
    ] = 0,
    browser: Annotated[bool, typer.Option(help="Open a browser, if there is a display.")] = True,
    link: Annotated[
        bool, typer.Option("--link", help="Print a link to a remote server's own port, and end.")
    ] = False,
) -> None:
    """Show nodes, GPUs, the queue and usage in a browser. It prints a link that works once.

    Example: gpuyard dashboard --port 8751
    """
    if not link:
        _relay(connect(), port, browser)
    elif address := Connection.from_environment().url:
        url = address if "://" in address else f"http://{address}"
        print(connect().request_once("POST", "/v1/logins", {"url": url})["link"])
    else:
        raise GpuyardError(
            f"--link needs {SERVER_VARIABLE} and a token, or a login; without them, leave it out"
        )


def _relay(client: Connection, port: int, wants_browser: bool) -> None:
    from gpuyard.client.browser import opened_in_browser
    from gpuyard.server.dashboard.logins import LINK_S, Logins
    from gpuyard.server.dashboard.relay import Relay
    from gpuyard.server.listeners import listen_on_tcp

    is_forwarded = bool(port)
    logins, user = Logins(), client.request("GET", "/v1/server")["user"]
    # uvicorn raises the signal again once it has stopped.
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    with ExitStack() as stack, suppress(KeyboardInterrupt):
        listener = stack.enter_context(listen_on_tcp("127.0.0.1", port, has_tls=False))
        port = listener.getsockname()[1]
        new_link = partial(logins.new_link, f"http://127.0.0.1:{port}", user)
        print(new_link(), flush=True)
        keys = "Enter prints another, and " if _on_enter(lambda: print(new_link(), flush=True)) else ""
        say(f"the link works once, within {LINK_S // 60} minutes; {keys}Ctrl-C ends the dashboard")
        if wants_browser and any(map(os.environ.get, ("DISPLAY", "WAYLAND_DISPLAY", "BROWSER"))):
            stack.enter_context(opened_in_browser(new_link()))
        elif "SSH_CONNECTION" in os.environ and not is_forwarded:
            say(f"on your own machine, first run: ssh -N -L {port}:127.0.0.1:{port} {os.uname().nodename}")
        Relay(client, logins, reads_files=not client.remote).run([listener])


def _on_enter(act: Callable[[], None]) -> bool:
    """Call `act` whenever Enter is pressed. Return False if there is no terminal."""

    def listen() -> None:
        with suppress(OSError):
            while os.read(0, 1024):
                act()

    if not os.isatty(0):
        return False
    # In the background the read then fails, and does not stop the process.
    signal.signal(signal.SIGTTIN, signal.SIG_IGN)
    threading.Thread(target=listen, daemon=True).start()
    return True
