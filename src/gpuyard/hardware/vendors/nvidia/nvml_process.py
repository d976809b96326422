"""Asks NVML from child processes, so that a driver that hangs or crashes can't take gpuyard with it."""

import json
import select
import subprocess
import sys
import threading
import time
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path
from xml.etree.ElementTree import Element, SubElement, fromstring

from gpuyard.hardware.sampling.pause import is_paused
from gpuyard.hardware.vendors.nvidia.report import ROOT, serialize
from gpuyard.hardware.vendors.nvidia.topology import write_matrix

# Without persistence mode, starting NVML on eight GPUs can take half a minute.
_DEADLINE_S = 90
_NO_ANSWER = "no answer"
_CRASHED = "it crashed"
_EXIT_WAIT_S = 2
_PAUSE_POLL_S = 0.1

# A process that is stuck inside the driver does not die. While it is there, what it was stuck on is not
# asked again, or each reading would leave another. The key is a GPU's index, or None for NVML as a whole.
_stuck: dict[int | None, "subprocess.Popen[bytes]"] = {}
_one_query_at_a_time = threading.Lock()


def query_nvml(root: Path) -> tuple[str, str]:
    """Return the report and link matrix, in nvidia-smi's forms, of the machine whose root is `root`."""
    with _one_query_at_a_time:
        return _query([str(root), "report"])


def compute_processes(root: Path) -> dict[str | None, set[int]]:
    """List the pids that compute on each GPU and MIG device, by UUID. One without an answer is left out."""
    with _one_query_at_a_time:
        report, _ = _query([str(root), "processes"])
    listed = fromstring(report).iter("processes")
    return {each.get("uuid"): set(map(int, each.attrib["pids"].split())) for each in listed}


def _query(arguments: list[str]) -> tuple[str, str]:
    while is_paused():
        time.sleep(_PAUSE_POLL_S)
    for key in [key for key, child in _stuck.items() if child.poll() is not None]:
        del _stuck[key]
    if None in _stuck:
        return failure_report(f"{_NO_ANSWER} in {_DEADLINE_S} s"), ""
    skipped = [index for index in _stuck if index is not None]
    report, matrix, silent, child = _ask_child(arguments, skipped)
    if len(silent) > 1:
        report = _ask_each_alone(arguments, report, [index for index in silent if index is not None])
    elif silent:
        _stuck[silent[0]] = child
    return report, matrix


def is_silent(report: str | None) -> bool:
    """Return whether NVML as a whole hung or crashed, which says nothing of any one GPU."""
    return bool(report and fromstring(report).findtext("nvml_error", "").startswith((_NO_ANSWER, _CRASHED)))


def _ask_each_alone(arguments: list[str], report: str, indices: list[int]) -> str:
    """Ask the silent GPUs one by one, since one's call can hang with a lock that the others' calls need."""
    whole = fromstring(report)
    gpus = whole.findall("gpu")

    def ask(index: int) -> None:
        answer, _, silent, child = _ask_child(arguments, set(range(len(gpus))) - {index})
        if silent:
            _stuck[index] = child
        elif len(alone := fromstring(answer).findall("gpu")) == len(gpus):
            gpus[index][:] = list(alone[index])

    with ThreadPoolExecutor(len(indices)) as pool:
        list(pool.map(ask, indices))
    return serialize(whole)


def _ask_child(
    arguments: list[str], skipped: Iterable[int]
) -> tuple[str, str, list[int | None], "subprocess.Popen[bytes]"]:
    """Return the report, the matrix, the GPUs that gave no answer (None for all), and the process."""
    command = [sys.executable, "-P", "-m", f"{__package__}.nvml", *arguments, *map(str, skipped)]
    child = subprocess.Popen(
        command, stdin=subprocess.DEVNULL, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL
    )
    assert child.stdout is not None
    with child.stdout:
        # One line is read, since the pipe of a process with a stuck thread never closes.
        has_answered = select.select([child.stdout], [], [], _DEADLINE_S)[0]
        line = child.stdout.readline() if has_answered else b""
    with suppress(subprocess.TimeoutExpired):
        child.wait(_EXIT_WAIT_S)
    child.kill()
    if not has_answered:
        return failure_report(f"{_NO_ANSWER} in {_DEADLINE_S} s"), "", [None], child
    if not line.endswith(b"\n"):
        return failure_report(f"{_CRASHED} with status {child.returncode}"), "", [], child
    report, links, silent = json.loads(line)
    return report, write_matrix(links) if links else "", silent, child


def failure_report(error: str) -> str:
    root = Element(ROOT)
    SubElement(root, "nvml_error").text = error
    return serialize(root)
