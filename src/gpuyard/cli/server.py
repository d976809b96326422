"""`gpuyard serve` and `gpuyard stop`."""

import json
import os
import re
import sys
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated

import typer

from gpuyard.cli.connect import connect
from gpuyard.cli.console import log_to_stderr, say, say_if_pretend
from gpuyard.client.connection import stop_server
from gpuyard.client.embedded import READY
from gpuyard.common.database_urls import DATABASE_VARIABLE, checked_url
from gpuyard.common.environment import pretend_source
from gpuyard.common.labels import DNS_NAME
from gpuyard.common.text import is_number
from gpuyard.jobs.home import Home

_MAX_LOG_BYTES = 10 << 20


def serve(
    slots: Annotated[
        int | None,
        typer.Option(min=1, metavar="N", help="CPU slots, on each node.", show_default="the usable cores"),
    ] = None,
    listen: Annotated[
        str | None,
        typer.Option(metavar="HOST:PORT", help="Also serve holders of a token. Off loopback it needs TLS."),
    ] = None,
    tls_cert: Annotated[
        Path | None, typer.Option(metavar="FILE", help="The certificate for --listen, as PEM.")
    ] = None,
    tls_key: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Its key, if that is a file of its own.")
    ] = None,
    system: Annotated[
        bool, typer.Option("--system", help="Serve every user of this machine. It needs root.")
    ] = False,
    kubeconfig: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Run jobs as pods on this cluster.")
    ] = None,
    in_cluster: Annotated[
        bool,
        typer.Option(
            "--in-cluster", help="In a pod: run jobs on its cluster, for every user. The chart uses it."
        ),
    ] = False,
    image: Annotated[
        str | None, typer.Option(metavar="NAME", help="On a cluster, the image of jobs that name none.")
    ] = None,
    namespace: Annotated[
        str | None,
        typer.Option(
            metavar="NAME", help="On a cluster, where the pods go.", show_default="the kubeconfig's"
        ),
    ] = None,
    database: Annotated[
        str | None,
        typer.Option(
            metavar="URL",
            envvar=DATABASE_VARIABLE,
            help="Keep the queue in PostgreSQL from now on. On a cluster, a second server is then a standby.",
        ),
    ] = None,
    unit: Annotated[
        bool, typer.Option("--print-unit", help="Print the systemd unit for --system, and end.")
    ] = False,
    on_demand: Annotated[bool, typer.Option("--on-demand", hidden=True)] = False,
) -> None:
    """Run the server in the foreground. Other commands start one by themselves if there is none.

    Example: gpuyard serve --slots 16
    """
    address = _parse_address(listen) if listen is not None else None
    if (tls_cert or tls_key) and not (tls_cert and address):
        raise typer.BadParameter("TLS needs both --listen and --tls-cert", param_hint="--tls-cert")
    if in_cluster and (system or kubeconfig):
        raise typer.BadParameter("it does not go with --system or --kubeconfig", param_hint="--in-cluster")
    cluster = {
        "kubeconfig": str(kubeconfig.absolute()) if kubeconfig else None,
        "image": image,
        "namespace": namespace,
    }
    if not (kubeconfig or in_cluster):
        if image or namespace:
            raise typer.BadParameter(
                "it needs --kubeconfig", param_hint="--image" if image else "--namespace"
            )
        cluster = {}
    if namespace and not re.fullmatch(DNS_NAME, namespace):
        raise typer.BadParameter("give lower-case letters, digits and dashes", param_hint="--namespace")
    url = database_url(database, "--database") if database else None
    if unit:
        _print_unit(cluster | {"database": url})
        return
    from gpuyard.server import main as server
    from gpuyard.server.runner_choice import RunnerOptions

    home, pretend = Home.system() if system else Home.private(), pretend_source()
    if in_cluster:
        home.share()

    def on_ready() -> None:
        if on_demand:
            _move_output_to_log(home)
        say_if_pretend(pretend)

    log_to_stderr()
    tls = (tls_cert, tls_key) if tls_cert else None
    server.serve(
        server.Options(home, RunnerOptions(pretend, slots, cluster, on_demand), address, tls, url), on_ready
    )


def database_url(text: str, option: str) -> str:
    try:
        return checked_url(text)
    except ValueError as error:
        raise typer.BadParameter(str(error), param_hint=option) from None


def _print_unit(options: Mapping[str, str | None]) -> None:
    def word(text: str) -> str:
        return json.dumps(text, ensure_ascii=False).replace("%", "%%").replace("$", "$$")

    more = "".join(f" {word(f'--{name}={value}')}" for name, value in options.items() if value)
    unit = (
        Path(__file__)
        .with_name("gpuyard.service")
        .read_text()
        .replace("serve --system", f"serve --system{more}")
    )
    print(unit.replace("/usr/local/bin/gpuyard", f"{word(sys.executable)} -P -m gpuyard"), end="")


def _parse_address(text: str) -> tuple[str, int]:
    host, _, port = text.rpartition(":")
    if not host or not is_number(port, 5) or int(port) > 65535:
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
    if stop_server(Home.private()):
        say("the server has stopped")
    elif Home.find().is_system:
        say("no private server is running; `systemctl stop gpuyard` ends the system service")
    else:
        say("no server is running")


def reload() -> None:
    """Make the server read config.toml and its GPUs again. No job is disturbed.

    Example: gpuyard reload
    """
    say(f"{connect().request('POST', '/v1/server/reload')['config']} is in force")
