"""`gpuyard agent`."""

from pathlib import Path
from typing import Annotated, Literal

import typer

from gpuyard.cli.console import log_to_stderr, say
from gpuyard.common.environment import pretend_source
from gpuyard.common.paths import AGENT_CONFIG


def agent(
    node: Annotated[str, typer.Option(metavar="NAME", help="This machine's name in Kubernetes.")],
    kubeconfig: Annotated[
        Path | None,
        typer.Option(metavar="F", help="The cluster.", show_default="the pod's own, or $KUBECONFIG"),
    ] = None,
    config: Annotated[
        Path | None,
        typer.Option(
            metavar="F", help="The settings, which the options below override.", show_default=AGENT_CONFIG
        ),
    ] = None,
    mode: Annotated[
        Literal["device-plugin", "dra"] | None,
        typer.Option(help="How GPUs are offered.", show_default="device-plugin"),
    ] = None,
    kubelet_dir: Annotated[
        Path | None,
        typer.Option(metavar="DIR", help="The kubelet's --root-dir.", show_default="/var/lib/kubelet"),
    ] = None,
    integrated: Annotated[bool, typer.Option("--integrated", help="Offer integrated GPUs too.")] = False,
    interval: Annotated[
        float | None,
        typer.Option(min=0.1, max=86400, metavar="S", help="Seconds between readings.", show_default="30"),
    ] = None,
    listen: Annotated[
        str | None, typer.Option(metavar="HOST:PORT", help="Serve /metrics, /healthz and /readyz there.")
    ] = None,
    metrics_token_file: Annotated[
        Path | None,
        typer.Option(
            metavar="F", help="The bearer token for /metrics.", show_default="only loopback may ask"
        ),
    ] = None,
    dcgm_names: Annotated[
        bool, typer.Option("--dcgm-names", help="Also serve the metrics under DCGM exporter's names.")
    ] = False,
    withdraw: Annotated[
        bool,
        typer.Option("--withdraw", help="Remove a stopped agent's labels, conditions and slices, and exit."),
    ] = False,
) -> None:
    """Label a Kubernetes node and offer its GPUs to pods. Runs in the foreground, as root.

    Example: gpuyard agent --node gpu01 --kubeconfig /etc/gpuyard/kubeconfig --mode dra
    """
    from gpuyard.agent import publisher
    from gpuyard.agent.loop import Options, run_agent
    from gpuyard.kube.client import open_client

    if withdraw:
        publisher.withdraw(open_client(kubeconfig), node)
        say(f"{node} has nothing of the agent's left")
        return
    log_to_stderr()
    folder = kubelet_dir and str(kubelet_dir.absolute())
    given = {
        "mode": mode,
        "kubelet_dir": folder,
        "integrated": integrated,
        "interval": interval,
        "listen": listen,
        "dcgm_names": dcgm_names,
        "metrics_token_file": metrics_token_file and str(metrics_token_file.absolute()),
    }
    settings = {key: value for key, value in given.items() if value}
    run_agent(Options(node, kubeconfig, config, pretend_source(), settings))
