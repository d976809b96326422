"""`gpuyard chart` and `alerts`."""

from pathlib import Path
from typing import Annotated

import typer

from gpuyard.cli import host_options
from gpuyard.cli.console import say


def chart(
    spec_file: Annotated[
        Path | None,
        typer.Option("--values", metavar="SPEC", help="Print the chart's values for a spec's pools instead."),
    ] = None,
) -> None:
    """Print the folder of gpuyard's Helm chart.

    Example: gpuyard chart --values cluster.toml > pools.yaml
    """
    import yaml

    from gpuyard.common.labels import POOL_LABEL
    from gpuyard.spec.chart import CHART, chart_values

    if not spec_file:
        print(CHART)
        return
    values = chart_values(host_options.load_spec(spec_file))
    print(yaml.safe_dump(values, sort_keys=False, default_flow_style=None), end="")
    for name, pool in values["pools"].items():
        if "nodeSelector" in pool:
            say(f"the nodes of {name} need the label {POOL_LABEL}={name}")


def alerts() -> None:
    """Print alerting rules for Prometheus.

    Example: gpuyard alerts > /etc/prometheus/gpuyard.rules.yml
    """
    from gpuyard.spec.chart import CHART

    print((CHART / "alerts.yaml").read_text(), end="")
