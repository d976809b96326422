"""`gpuyard agent`."""

from pathlib import Path
from typing import Annotated, Literal

import typer

from gpuyard.cli.console import log_to_stderr
from gpuyard.cli.scan import scan_machine
from gpuyard.model.settings import pretend_source


def agent(
    node: Annotated[str, typer.Option(metavar="NAME", help="This machine's name in Kubernetes.")],
    kubeconfig: Annotated[
        Path | None,
        typer.Option(metavar="F", help="The cluster.", show_default="the pod's own, or $KUBECONFIG"),
    ] = None,
    mode: Annotated[Literal["device-plugin"], typer.Option(help="How GPUs are offered.")] = "device-plugin",
    kubelet_dir: Annotated[Path, typer.Option(metavar="DIR", help="The kubelet's --root-dir.")] = Path(
        "/var/lib/kubelet"
    ),
    integrated: Annotated[bool, typer.Option("--integrated", help="Offer integrated GPUs too.")] = False,
    interval: Annotated[
        float, typer.Option(min=0.1, max=86400, metavar="S", help="Seconds between scans.")
    ] = 60,
) -> None:
    """Label a Kubernetes node and offer its GPUs to pods. Runs in the foreground, as root.

    Example: gpuyard agent --node gpu01 --kubeconfig /etc/gpuyard/kubeconfig
    """
    from gpuyard.agent.loop import Options, run_agent

    log_to_stderr()
    run_agent(Options(node, kubeconfig, kubelet_dir, pretend_source(), integrated, interval), scan_machine())
