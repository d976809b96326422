"""`gpuyard repairs`."""

from typing import Annotated

import typer

from gpuyard.cli.connect import connect
from gpuyard.cli.console import AsJson, print_json, print_table
from gpuyard.common.text import printable


def repairs(
    close_breaker: Annotated[
        bool,
        typer.Option("--close-breaker", help="Let repairs go on after too many faults. For managers only."),
    ] = False,
    as_json: AsJson = False,
) -> None:
    """List the repairs that wait or are under way, and the GPUs that need service.

    Example: gpuyard repairs
    """
    if close_breaker:
        answer = connect().request("POST", "/v1/repairs/actions", {"action": "close_breaker"})
    else:
        answer = connect().request("GET", "/v1/repairs")
    if as_json:
        print_json(answer)
        return
    if answer["breaker"]:
        print(f"The circuit breaker has stopped all repair: {printable(answer['breaker'])}.")
        print("Find the common cause, then run `gpuyard repairs --close-breaker`.")
    else:
        print(f'The server has repair = "{answer["repair"]}", and its circuit breaker is closed.')
    rows = [
        (each["node"], " ".join(each["gpus"]) or None, each["step"], each["stage"], each["waits_for"])
        for each in answer["repairs"]
    ]
    rows += [
        (each["node"], each["gpu"], "service", "waiting", "a person") for each in answer["needing_service"]
    ]
    if rows:
        print()
        print_table(("NODE", "GPUS", "STEP", "STAGE", "WAITS FOR"), rows)
