"""Loads all GPUs at once, proves each while it is hot, and times each link. It prints what it has measured.

Like probe.py, this file is sent to the host, and keeps to Python 3.6 and the standard library.

usage: burn_in.py SECONDS SEED (cuda|opencl ADDRESS UUID)...
"""

import json
import sys
import time
from ctypes import byref, c_int, c_size_t, c_uint
from functools import partial
from itertools import combinations
from statistics import median
from typing import Callable, Dict, List

from gpuyard.health.probe import BLOCK, DEADLINE_S, Child, CudaDevice, Device, Outcome, open_devices, prove

_MOST_BYTES = 256 << 20
_ROUNDS = 1 << 15
_COMPARED_BYTES = 4 << 20
_COPIES = 8


def _timed(work: Callable[[], None]) -> float:
    began = time.perf_counter()
    work()
    return time.perf_counter() - began


def _best_gb_s(size: int, copy: Callable[[], None]) -> float:
    return size / min(_timed(copy) for _ in range(_COPIES)) / 1e9


def _buffer_bytes(device: Device) -> int:
    return min(_MOST_BYTES, device.spare_bytes() // 8 // (4 * BLOCK) * (4 * BLOCK))


def load(device: Device, seconds: float) -> Dict[str, float]:
    """Keep the device busy, and return its speeds in the second half of that time, when it is hot."""
    size = _buffer_bytes(device)
    memory, words, zero = device.allocate(size), size // 4, c_uint()
    computing: List[float] = []
    writing, results = [], set()
    end = time.monotonic() + seconds
    while len(computing) < 2 or time.monotonic() < end:
        computing.append(_timed(partial(device.run, "spin", words, memory, c_uint(_ROUNDS))))
        results.add(hash(device.read(memory, min(size, _COMPARED_BYTES))))
        if len(results) > 1:
            raise RuntimeError("under load, the same computation gave different results")
        writing.append(_timed(partial(device.run, "pattern", words, memory, memory, zero, zero, zero)))
    hot = slice(len(computing) // 2, None)
    return {
        "compute": 2 * _ROUNDS * words / median(computing[hot]) / 1e9,
        "memory": size / median(writing[hot]) / 1e9,
    }


def _burn(target: List[str], seconds: float, seed: str) -> Outcome:
    devices = open_devices(*target)
    speeds = [load(each, seconds / len(devices)) for each in devices]
    slowest = {name: min(each[name] for each in speeds) for name in speeds[0]}
    return {**prove(devices, seed, with_memory=True), "speeds": slowest}


def _time_host_link(target: List[str]) -> Outcome:
    device = open_devices(*target)[0]
    size = _buffer_bytes(device)
    return {"speed": _best_gb_s(size, partial(device.write, device.allocate(size), device.host_buffer(size)))}


def _time_peer_link(addresses: List[str]) -> Outcome:
    """Copy each way between two GPUs that can reach each other's memory, and give the slower way."""
    pair, can_reach = [CudaDevice(address, "") for address in addresses], c_int()
    pair[0].call("cuDeviceCanAccessPeer", byref(can_reach), pair[0].handle, pair[1].handle)
    if not can_reach.value:
        return {}
    size, memories = _buffer_bytes(pair[1]), {}
    for own, other in (pair, pair[::-1]):
        own.call("cuCtxSetCurrent", own.context)
        own.call("cuCtxEnablePeerAccess", other.context, 0)
        memories[own] = own.allocate(size)

    def copy(own: CudaDevice, other: CudaDevice) -> None:
        own.call("cuCtxSetCurrent", own.context)
        own.call("cuMemcpyPeer", memories[other], other.context, memories[own], own.context, c_size_t(size))
        own.call("cuCtxSynchronize")

    return {"speed": min(_best_gb_s(size, partial(copy, *way)) for way in (pair, pair[::-1]))}


def _main(seconds: float, seed: str, words: List[str]) -> None:
    targets = [words[at : at + 3] for at in range(0, len(words), 3)]
    children = [Child(partial(_burn, each, seconds, seed)) for each in targets]
    outcomes = [each.outcome(seconds + DEADLINE_S) for each in children]
    working = [(target, outcome) for target, outcome in zip(targets, outcomes) if "speeds" in outcome]
    # Links are timed one at a time, since several may share a switch.
    for target, outcome in working:
        link = Child(partial(_time_host_link, target)).outcome()
        outcome["speeds"]["host"] = link.pop("speed", None)
        outcome.update(link)
    whole = [each for each in working if each[0][0] == "cuda" and not each[0][2].startswith("MIG")]
    for (first, outcome), (second, _) in combinations(whole, 2):
        link = Child(partial(_time_peer_link, [first[1], second[1]])).outcome()
        if link:
            outcome.setdefault("peers", {})[second[1]] = link
    print("\n" + json.dumps(outcomes))


if __name__ == "__main__":
    _main(float(sys.argv[1]), sys.argv[2], sys.argv[3:])
