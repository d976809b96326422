"""Describes this machine's cards, processors and memory, for the dashboard and `qhost`."""

import os
from collections.abc import Collection, Iterable, Sequence
from pathlib import Path

from gpuyard.common.json_types import Json
from gpuyard.hardware.inventory import Gpu, GpuReading
from gpuyard.hardware.memory import memory_bytes


def card_details(cards: Iterable[Gpu], whole_gpus: Sequence[Gpu], outdated: Collection[str]) -> list[Json]:
    """Describe each card. The load of the `outdated` ones, whose user has changed since, is left out."""
    whole, details = {gpu.id: number for number, gpu in enumerate(whole_gpus)}, []
    for card in cards:
        # The driver gives the load of a whole GPU, which says nothing of one MIG instance.
        load = card.view.load if card.id in whole and card.id not in outdated else GpuReading()
        partitions = card.view.partitions if card.id in whole else ()
        details.append(
            {
                "id": card.id,
                "address": card.address,
                "number": whole[card.id.partition("/")[0]],
                "lost": card.view.is_lost,
                # That a card is handed out only as its partitions is no sickness.
                "healthy": not card.faults and (not card.problem or bool(partitions)),
                "uuid": card.view.uuid,
                "utilization": load.busy_percent,
                "memory_used_mib": load.memory_used_mib,
                "partitions": [partition.to_json() for partition in partitions],
            }
        )
    return details


def machine_load() -> Json:
    memory, cores = memory_bytes(), set()
    for folder in Path("/sys/devices/system/cpu").glob("cpu[0-9]*/topology"):
        cores.add(((folder / "physical_package_id").read_text(), (folder / "core_id").read_text()))
    return {
        "threads": os.cpu_count(),
        "cores": len(cores) or None,
        "sockets": len({socket for socket, _ in cores}) or None,
        "load": os.getloadavg()[1],
        "memory_bytes": memory["MemTotal"],
        "used_memory_bytes": memory["MemTotal"] - memory["MemAvailable"],
        "swap_bytes": memory["SwapTotal"],
        "used_swap_bytes": memory["SwapTotal"] - memory["SwapFree"],
    }
