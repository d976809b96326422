"""`gpuyard nodes`, `drain` and `resume`."""

import time
from typing import Annotated

import typer

from gpuyard.cli.connect import connect
from gpuyard.cli.console import AsJson, print_json, print_table, say
from gpuyard.client.connection import Connection
from gpuyard.client.http import query
from gpuyard.common.errors import RefusedError
from gpuyard.common.json_types import Json
from gpuyard.common.text import counted, printable

Nodes = Annotated[
    list[str], typer.Argument(metavar="NODE", help="Names, patterns, ranges such as 'gpu[01-04]', or @GROUP.")
]
Gpu = Annotated[
    str | None,
    typer.Option(metavar="ID", help="Only this GPU or MIG instance, by its id, such as 0000:17:00.0."),
]


def nodes(as_json: AsJson = False) -> None:
    """List the nodes with their state, and why any takes no new jobs.

    Example: gpuyard nodes
    """
    answer = connect().request("GET", "/v1/nodes")
    if as_json:
        print_json(answer)
    else:
        print_table(
            ("NODE", "STATE", "FREE GPUS", "FREE SLOTS", "TASKS", "REASON"), map(_row, answer["nodes"])
        )


def _row(node: Json) -> tuple[object, ...]:
    reason = node["reason"]
    if node["state"] in ("draining", "drained"):
        reason += (
            f" ({node['changed_by']}, {time.strftime('%Y-%m-%d %H:%M', time.localtime(node['changed_at']))})"
        )
    reason = reason or "; ".join(f"{gpu['id']}: {gpu['problem']}" for gpu in node["gpus"] if gpu["problem"])
    gpus = f"{sum(gpu['free'] for gpu in node['gpus']):g} of {len(node['gpus'])}"
    return (
        node["name"],
        node["state"],
        gpus,
        f"{node['free_slots']} of {node['slots']}",
        node["tasks"],
        reason,
    )


def drain(
    names: Nodes,
    reason: Annotated[str, typer.Option(metavar="TEXT", help="Why. Users see it while their jobs wait.")],
    gpu: Gpu = None,
    wait: Annotated[
        bool, typer.Option("--wait", help="Return only when no task runs there, or after the reboot.")
    ] = False,
    reboot: Annotated[
        bool, typer.Option("--reboot", help="Reboot each node once it is empty, then resume it.")
    ] = False,
    as_json: AsJson = False,
) -> None:
    """Take nodes or a GPU out of service. Running jobs finish, and no new one starts. For managers only.

    Example: gpuyard drain gpu03 --reason 'replace a fan' --wait
    """
    if reboot and gpu:
        raise typer.BadParameter("--reboot is for whole nodes; leave out --gpu")
    client = connect()
    action = {"action": "drain", "nodes": names, "gpu": gpu, "reason": reason}
    drained = client.request("POST", "/v1/nodes/actions", action | ({"reboot": True} if reboot else {}))[
        "nodes"
    ]
    if reboot:
        _follow_reboots(client, drained, wait, as_json)
        return
    for node in drained:
        if wait and (tasks := _tasks_left(node, gpu)):
            say(f"waiting for {counted(tasks, 'task')} on {node['name']}")
        while wait and _tasks_left(node, gpu):
            node |= client.request("GET", f"/v1/nodes/{node['name']}{query(wait=30, gpu=gpu)}")
        if not as_json and (tasks := _tasks_left(node, gpu)) is not None:
            state = f"draining, with {counted(tasks, 'task')} running" if tasks else "drained"
            print(f"{_title(node, gpu)} is {state}.")
    if as_json:
        print_json({"nodes": drained})
    if resumed := [node["name"] for node in drained if _tasks_left(node, gpu) is None]:
        part = f"GPU {gpu} of " if gpu else ""
        raise RefusedError(f"{part}node {resumed[0]} was resumed meanwhile; drain it again")


def _follow_reboots(client: Connection, drained: list[Json], wait: bool, as_json: bool) -> None:
    for node in drained if wait else ():
        say(f"waiting for {node['name']} to be empty, and to come back from its reboot")
        while any(
            each["node"] == node["name"] and each["is_ordered"]
            for each in client.request("GET", "/v1/repairs")["repairs"]
        ):
            time.sleep(1)
        node |= client.request("GET", f"/v1/nodes/{node['name']}")
        if (last := node["history"][-1])["action"] != "resume" or last["user"] != "gpuyard":
            what = f"{last['user']} has resumed it" if last["action"] == "resume" else last["reason"]
            raise RefusedError(f"node {node['name']} has not rebooted: {what}")
    if as_json:
        print_json({"nodes": drained})
        return
    for node in drained:
        tasks = f", after {counted(node['tasks'], 'task')}" if node["tasks"] else ""
        print(f"Node {node['name']} {'has rebooted, and is resumed' if wait else f'is to reboot{tasks}'}.")


def _tasks_left(node: Json, gpu: str | None) -> int | None:
    """How many tasks still run on the drained node or GPU. None means that it is in service."""
    if gpu:
        return next((each["tasks"] for each in node["drained_gpus"] if each["id"] == gpu), None)
    return node["tasks"] if node["state"] in ("draining", "drained") else None


def _title(node: Json, gpu: str | None) -> str:
    return f"GPU {printable(gpu)} of node {node['name']}" if gpu else f"Node {node['name']}"


def resume(
    names: Nodes,
    reason: Annotated[str, typer.Option(metavar="TEXT", help="A note for the node's history.")] = "",
    gpu: Gpu = None,
    as_json: AsJson = False,
) -> None:
    """Put drained nodes or a drained GPU back in service. For managers only.

    Example: gpuyard resume gpu03
    """
    answer = connect().request(
        "POST", "/v1/nodes/actions", {"action": "resume", "nodes": names, "gpu": gpu, "reason": reason}
    )
    if as_json:
        print_json(answer)
        return
    for node in answer["nodes"]:
        subject = "its node" if gpu else "it"
        still = f", but {subject} is unavailable: {printable(node['reason'])}" if node["reason"] else ""
        print(f"{_title(node, gpu)} {'is resumed' if node['changed'] else 'was not drained'}{still}.")
