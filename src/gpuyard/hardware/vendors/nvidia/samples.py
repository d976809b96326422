"""Samples NVIDIA's GPUs: through a child process that keeps NVML open, or from a snapshot's report."""

import select
import subprocess
import sys
from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from xml.etree.ElementTree import Element

from gpuyard.common.errors import GpuyardError
from gpuyard.hardware.inventory import Gpu
from gpuyard.hardware.numbers import decimal, measure
from gpuyard.hardware.sampling.samples import Extras, GpuSample, ProcessUse, Sensor
from gpuyard.hardware.snapshot.collect import NVIDIA_XML
from gpuyard.hardware.snapshot.tree import FileTree
from gpuyard.hardware.vendors.nvidia.report import address_in, parse_report, read_load, value_at

# Without persistence mode, starting NVML on eight GPUs can take half a minute.
_DEADLINE_S = 90
_EXIT_WAIT_S = 1
_INSTANCE_IDS = ("gpu_instance_id", "compute_instance_id")
_SENSORS: dict[Sensor, str] = {
    "memory_busy_percent": "utilization/memory_util",
    "encoder_percent": "utilization/encoder_util",
    "decoder_percent": "utilization/decoder_util",
    "memory_free_mib": "fb_memory_usage/free",
    "memory_reserved_mib": "fb_memory_usage/reserved",
    "memory_temperature_c": "temperature/memory_temp",
    "compute_clock_mhz": "clocks/sm_clock",
    "memory_clock_mhz": "clocks/mem_clock",
    "pcie_replays": "pci/replay_counter",
    "correctable_remapped_rows": "remapped_rows/remapped_row_corr",
    "uncorrectable_remapped_rows": "remapped_rows/remapped_row_unc",
}


class NvidiaSampler:
    def __init__(self, tree: FileTree, root: Path | None) -> None:
        self._tree, self._root = tree, root
        self._child: subprocess.Popen[bytes] | None = None

    def read(self, gpus: Sequence[Gpu], extras: Extras) -> dict[str, GpuSample]:
        text = self._ask_child(extras) if self._root else self._tree.text(NVIDIA_XML)
        if text is None:
            return {}
        if error := (report := parse_report(text)).findtext("nvml_error"):
            raise GpuyardError(f"NVIDIA's management library does not work: {error}")
        return {name: sample for gpu in report.findall("gpu") for name, sample in _samples(gpu, extras)}

    def close(self) -> None:
        if child := self._child:
            child.kill()
            with suppress(subprocess.TimeoutExpired):
                child.wait(_EXIT_WAIT_S)

    def _ask_child(self, extras: Extras) -> str:
        child = self._child
        # A child that is stuck inside the driver does not die, and another would only join it.
        if not child or child.poll() is not None:
            command = [sys.executable, "-P", "-m", f"{__package__}.nvml_samples", str(self._root)]
            if child:
                child.communicate()
            child = self._child = subprocess.Popen(
                command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL
            )
        assert child.stdin
        assert child.stdout
        with suppress(BrokenPipeError):
            wanted = " ".join(name for name, is_wanted in extras._asdict().items() if is_wanted)
            child.stdin.write(f"{wanted}\n".encode())
            child.stdin.flush()
        has_answered = select.select([child.stdout], [], [], _DEADLINE_S)[0]
        if not (line := child.stdout.readline() if has_answered else b"").endswith(b"\n"):
            self.close()
            raise GpuyardError("NVIDIA's management library gave no answer")
        return line.decode()


def _samples(gpu: Element, extras: Extras) -> Iterator[tuple[str, GpuSample]]:
    if not (address := address_in(gpu)):
        return
    processes = gpu.findall("processes/process_info")
    yield address, _sample(gpu, processes, extras)
    for index, device in enumerate(gpu.findall("mig_devices/mig_device")):
        own = [
            each
            for each in processes
            if all(each.findtext(tag) == device.findtext(tag) for tag in _INSTANCE_IDS)
        ]
        yield f"{address}/{index}", _sample(device, own, extras)


def _sample(element: Element, processes: Sequence[Element], extras: Extras) -> GpuSample:
    sensors = {name: measure(value_at(element, path)) for name, path in _SENSORS.items() if extras.sensors}
    if extras.sensors and (failure := value_at(element, "remapped_rows/remapped_row_failure")):
        sensors["remap_failed"] = failure == "Yes"
    # A process that both computes and draws is listed for each.
    by_pid = {
        pid: ProcessUse(pid, measure(each.findtext("sm_util")), measure(each.findtext("used_memory")))
        for each in processes
        if (pid := decimal(each.findtext("pid"))) is not None
    }
    return GpuSample(
        read_load(element),
        measure(element.findtext("total_energy"), 1000),
        list(by_pid.values()),
        {name: value for name, value in sensors.items() if value is not None},
    )
