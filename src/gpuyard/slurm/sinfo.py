"""usage: sinfo [options]

Lists the partitions and their nodes. Nodes that agree in all the columns share a line.

  -p partitions  -n nodes  -t states  -N  -l  -s  -R  -h  -o '%P %G'  -O partition,gresused
  -S fields  -i seconds

Example: sinfo -N -O nodelist,gres:30,gresused:30
"""

import os
import time
from collections.abc import Iterable
from functools import partial
from typing import NamedTuple

from gpuyard.client.connection import Connection
from gpuyard.common.json_types import Json
from gpuyard.dialects.slurm.getopt import UsageError, table
from gpuyard.dialects.slurm.hostlists import compress, expand, in_order
from gpuyard.dialects.slurm.moments import format_moment
from gpuyard.dialects.slurm.submission import split_list
from gpuyard.dialects.slurm.values import format_time
from gpuyard.slurm.columns import (
    Column,
    Field,
    format_table,
    parse_long_format,
    parse_order,
    parse_short_format,
)
from gpuyard.slurm.command import read_options, repeated, run
from gpuyard.slurm.nodes import SHORT_STATES, free_memory_mib, gres, gres_used, node_state, used_cpus
from gpuyard.slurm.reservations import reservation_table

_OPTIONS = table("""
    all,a clusters|cluster,M= dead,d exact,e federation format,o= Format,O= hide iterate,i= list-reasons,R
    local long,l noconvert Node,N nodes,n= noheader,h partition,p= reservation,T responding,r
    sort,S= states,t= summarize,s
""")
_WORKING = ("idle", "mixed", "allocated")
_STATE_WORDS = {
    **{short: {long} for long, short in SHORT_STATES.items()},
    **{long: {long} for long in SHORT_STATES},
    **dict.fromkeys(("alloc", "allocated"), frozenset({"allocated", "mixed"})),
    "drain": {"draining", "drained"},
    **dict.fromkeys(
        ("comp", "completing", "fail", "maint", "no_respond", "reserved", "unknown"), frozenset[str]()
    ),
}


class _Line(NamedTuple):
    cluster: str
    name: str
    partition: Json
    nodes: list[Json]


def _counts(line: _Line, of_cpus: bool) -> list[int]:
    """How many nodes or CPUs are allocated, idle and out of service, and how many there are."""
    sizes = [node["slots"] if of_cpus else 1 for node in line.nodes]
    used = [used_cpus(node) if of_cpus else int(bool(node["tasks"])) for node in line.nodes]
    idle = sum(
        size - count
        for node, size, count in zip(line.nodes, sizes, used, strict=True)
        if node_state(node) in _WORKING
    )
    return [sum(used), idle, sum(sizes) - sum(used) - idle, sum(sizes)]


def _limit(line: _Line) -> str:
    return format_time(line.partition["h_rt"]) if line.partition["h_rt"] else "infinite"


def _is_up(line: _Line) -> bool:
    return not line.partition["nodes"] or line.partition["disabled"] != line.partition["nodes"]


_OF_PARTITION: dict[str, Field[_Line]] = {
    "partition": Field("P", "PARTITION", lambda line: line.name + "*" * line.partition["is_default"]),
    "partitionname": Field("R", "PARTITION", lambda line: line.name),
    "available": Field("a", "AVAIL", lambda line: "up" if _is_up(line) else "down"),
    "time": Field("l", "TIMELIMIT", _limit),
    "defaulttime": Field("L", "DEFAULTTIME", lambda _: "n/a"),
    "size": Field("s", "JOB_SIZE", lambda _: "1-infinite"),
    "root": Field("r", "ROOT", lambda _: "no"),
    "oversubscribe": Field("h", "OVERSUBSCRIBE", lambda _: "NO"),
    "groups": Field("g", "GROUPS", lambda line: ",".join(line.partition["groups"]) or "all"),
    "prioritytier": Field("p", "PRIO_TIER", lambda line: line.partition["priority"]),
}
_SUMS: dict[str, Field[_Line]] = {
    "cluster": Field("V", "CLUSTER", lambda line: line.cluster),
    "nodes": Field("D", "NODES", lambda line: len(line.nodes)),
    "nodelist": Field("N", "NODELIST", lambda line: compress(node["name"] for node in line.nodes)),
    "nodeaiot": Field("F", "NODES(A/I/O/T)", lambda line: "{}/{}/{}/{}".format(*_counts(line, False))),
    "nodeai": Field("A", "NODES(A/I)", lambda line: "{}/{}".format(*_counts(line, False))),
    "cpusstate": Field("C", "CPUS(A/I/O/T)", lambda line: "{}/{}/{}/{}".format(*_counts(line, True))),
}
_OF_NODE: dict[str, Field[Json]] = {
    "statecompact": Field("t", "STATE", lambda node: SHORT_STATES[node_state(node)]),
    "statelong": Field("T", "STATE", node_state),
    "nodehost": Field("n", "HOSTNAMES", lambda node: node["name"]),
    "nodeaddr": Field("o", "NODE_ADDR", lambda node: node["name"]),
    "cpus": Field("c", "CPUS", lambda node: node["slots"]),
    # A slot is a CPU, whatever the host's sockets and cores are.
    "socketcorethread": Field("z", "S:C:T", lambda node: f"{node['slots']}:1:1"),
    "sockets": Field("X", "SOCKETS", lambda node: node["slots"]),
    "cores": Field("Y", "CORES", lambda _: 1),
    "threads": Field("Z", "THREADS", lambda _: 1),
    "cpusload": Field("O", "CPU_LOAD", lambda node: f"{node['load']:.2f}"),
    "memory": Field("m", "MEMORY", lambda node: node["memory_mib"]),
    "allocmem": Field("", "ALLOCMEM", lambda node: node["memory_mib"] - node["free_memory_mib"]),
    "freemem": Field("e", "FREE_MEM", free_memory_mib),
    "disk": Field("d", "TMP_DISK", lambda node: node["counted"].get("tmp", {}).get("total", 0)),
    "weight": Field("w", "WEIGHT", lambda _: 1),
    "gres": Field("G", "GRES", gres),
    "gresused": Field("", "GRES_USED", gres_used),
    "features": Field("f", "AVAIL_FEATURES", lambda node: ",".join(node["features"]) or None),
    "features_act": Field("b", "ACTIVE_FEATURES", lambda node: ",".join(node["features"]) or None),
    "reason": Field("E", "REASON", lambda node: node["reason"] or "none"),
    "user": Field("u", "USER", lambda node: (node["reason"] and node["changed_by"]) or "Unknown"),
    "timestamp": Field("H", "TIMESTAMP", lambda node: format_moment(node["reason"] and node["changed_at"])),
}


def _of_first_node(field: Field[Json]) -> Field[_Line]:
    return Field(field.letter, field.title, lambda line: field.value(line.nodes[0]) if line.nodes else "n/a")


_FIELDS = _OF_PARTITION | _SUMS | {name: _of_first_node(field) for name, field in _OF_NODE.items()}


def main() -> int:
    return run("sinfo", _sinfo, __doc__)


def _sinfo(words: list[str]) -> int:
    given, others = read_options(words, _OPTIONS, last_wins=("format", "Format", "sort", "iterate"))
    if others:
        raise UsageError(f"Unrecognized option: {others[0]}; name nodes with -n, and partitions with -p", 1)
    if "reservation" in given:
        print(
            reservation_table(
                Connection.from_environment().request("GET", "/v1/reservations")["reservations"]
            )
        )
        return 0
    return repeated(partial(_show, given), given.get("iterate"))


def _show(given: dict[str, str]) -> None:
    columns = _columns(given)
    lines = _lines(Connection.from_environment().request("GET", "/v1/slurm/site"), given, columns)
    for name, falls in reversed(parse_order(given.get("sort", ""), _FIELDS)):
        lines.sort(key=partial(_sort_key, name), reverse=falls)
    if given.keys() & {"long", "iterate"} and "noheader" not in given:
        print(time.ctime())
    print(format_table(lines, columns, _FIELDS, "noheader" not in given), end="")


def _sort_key(name: str, line: _Line) -> str:
    text = str(_FIELDS[name].value(line))
    return text.zfill(20) if text.isdigit() else text


def _columns(given: dict[str, str]) -> list[Column]:
    if "Format" in given:
        return parse_long_format(given["Format"], _FIELDS)
    if "format" in given:
        text = given["format"]
    elif "summarize" in given:
        text = "%#9P %.5a %.10l %.16F %N"
    elif "Node" in given and "long" in given:
        text = "%#9N %.6D %.#9P %.11T %4c %.8z %.6m %.8d %.6w %.8f %20E"
    elif "Node" in given:
        text = "%#9N %.6D %.#9P %6t"
    elif "list-reasons" in given:
        text = "%20E %12u %19H %6t %N" if "long" in given else "%20E %9u %19H %N"
    elif "long" in given:
        text = "%#9P %.5a %.10l %.10s %.4r %.8h %.10g %.6D %.11T %N"
    else:
        text = os.environ.get("SINFO_FORMAT") or "%#9P %.5a %.10l %.6D %.6t %N"
    return parse_short_format(text, _FIELDS)


def _lines(site: Json, given: dict[str, str], columns: list[Column]) -> list[_Line]:
    nodes = {node["name"]: node for node in _chosen_nodes(site["nodes"], given)}
    shown = [column.name for column in columns if column.name and column.name not in _SUMS]
    lines: dict[object, _Line] = {}
    members: set[tuple[object, str]] = set()
    for name, partition in site["partitions"].items():
        if "partition" in given and name not in split_list(given["partition"]):
            continue
        hosts = in_order(host for host in partition["nodes"] if host in nodes)
        if not hosts and "Node" not in given and _OF_PARTITION.keys() & shown:
            lines[name] = _Line(site["cluster"], name, partition, [])
        for host in hosts:
            line = _Line(site["cluster"], name, partition, [nodes[host]])
            key = (host, name) if "Node" in given else tuple(_FIELDS[each].value(line) for each in shown)
            if lines.setdefault(key, line) is not line and (key, host) not in members:
                lines[key].nodes.append(nodes[host])
            members.add((key, host))
    if "Node" not in given:
        return list(lines.values())
    places = {host: place for place, host in enumerate(in_order(nodes))}
    return sorted(lines.values(), key=lambda line: places[line.nodes[0]["name"]])


def _chosen_nodes(nodes: list[Json], given: dict[str, str]) -> Iterable[Json]:
    states = set(SHORT_STATES)
    if words := split_list(given.get("states", "").lower().replace("all,", ",").removesuffix("all")):
        if wrong := [word for word in words if word not in _STATE_WORDS]:
            raise UsageError(f"Invalid node state: {wrong[0]}; give any of {','.join(SHORT_STATES)}", 1)
        states = {state for word in words for state in _STATE_WORDS[word]}
    if "list-reasons" in given:
        states -= set(_WORKING)
    if "dead" in given:
        states &= {"down"}
    names = set(expand(given["nodes"])) if "nodes" in given else None
    return (node for node in nodes if node_state(node) in states and (names is None or node["name"] in names))
