"""Asking NVML from a child process, so that a driver that hangs or crashes can't take gpuyard with it."""

import json
import subprocess
import sys
from xml.etree.ElementTree import Element, SubElement

from gpuyard.hardware import nvidia_xml

# Without persistence mode, starting NVML on eight GPUs can take half a minute.
_DEADLINE_S = 90


def query_nvml() -> tuple[str, str]:
    """A report and a link matrix in nvidia-smi's forms. The matrix is empty if there is no GPU."""
    command = [sys.executable, "-P", "-m", "gpuyard.hardware.nvml"]
    child = subprocess.Popen(
        command, stdin=subprocess.DEVNULL, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL
    )
    try:
        output, _ = child.communicate(timeout=_DEADLINE_S)
    except subprocess.TimeoutExpired:
        # Not waited for: a process that is stuck inside the driver does not die.
        child.kill()
        return failure_report(f"no answer in {_DEADLINE_S} s"), ""
    if child.returncode != 0:
        return failure_report(f"it crashed with status {child.returncode}"), ""
    report, matrix = json.loads(output.splitlines()[-1])
    return report, matrix


def failure_report(error: str) -> str:
    root = Element(nvidia_xml.ROOT)
    SubElement(root, "nvml_error").text = error
    return nvidia_xml.serialize(root)
