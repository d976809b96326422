"""The names under which GPUs appear in Kubernetes."""

import re

from gpuyard.hardware.inventory import Gpu

VENDOR_LABEL = "gpuyard.io/vendor"
MODEL_LABEL = "gpuyard.io/model"
COUNT_LABEL = "gpuyard.io/count"
SIMULATED_LABEL = "gpuyard.io/simulated"
OWN_LABELS = frozenset({VENDOR_LABEL, MODEL_LABEL, COUNT_LABEL, SIMULATED_LABEL})
MIXED = "mixed"

MAX_NAME_LENGTH = 63


def resource_name(gpu: Gpu) -> str:
    return f"gpu.intel.com/{gpu.driver}" if gpu.vendor == "intel" else f"{gpu.vendor}.com/gpu"


def label_value(text: str, space: str = "-") -> str:
    """The nearest valid label value. One invalid value would make the API server refuse them all."""
    words = re.sub(r"[^A-Za-z0-9_. -]", "", text).split()
    return space.join(words).strip("-_.")[:MAX_NAME_LENGTH].rstrip("-_.")


def label_key(key: str) -> str:
    prefix, _, name = key.partition("/")
    return f"{prefix}/{label_value(name)}"
