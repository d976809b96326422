"""The names under which GPUs appear in Kubernetes."""

import re

from gpuyard.hardware.inventory import Gpu

VENDOR_LABEL = "gpuyard.io/vendor"
MODEL_LABEL = "gpuyard.io/model"
COUNT_LABEL = "gpuyard.io/count"
SIMULATED_LABEL = "gpuyard.io/simulated"
SERVER_LABEL = "gpuyard.io/server"
"""Marks the pods and other objects of a queue, with its server's name."""
MIXED = "mixed"

DRA_DRIVER = "gpu.gpuyard.io"
SHARED = ".shared"
INFINIBAND, ROCE = "rdma.gpuyard.io/infiniband", "rdma.gpuyard.io/roce"
# The node's conditions.
HEALTHY = "GPUsHealthy"
OFFERED = "GPUsOffered"
WORKING = "GPUsWorking"
LINKED = "GPUsLinked"
ADDRESSES_VARIABLE = "GPUYARD_GPU_ADDRESSES"
"""Tells a container the PCI addresses of the GPUs that a device plugin has given it."""
REPAIR_ANNOTATION = "gpuyard.io/repair"
"""On a node, its agent's report. On the Lease below, the turns that the server has granted."""
TURNS_NAMESPACE, TURNS_LEASE = "kube-node-lease", "gpuyard-repair"

MAX_NAME_LENGTH = 63


def is_own_label(key: str) -> bool:
    return key in (VENDOR_LABEL, MODEL_LABEL, COUNT_LABEL, SIMULATED_LABEL) or key.startswith(
        f"{COUNT_LABEL}."
    )


def resource_name(gpu: Gpu) -> str:
    return f"gpu.intel.com/{gpu.driver}" if gpu.vendor == "intel" else f"{gpu.vendor}.com/gpu"


def model_resource(gpu: Gpu) -> str:
    return f"gpuyard.io/{label_value(gpu.label[: MAX_NAME_LENGTH - len(SHARED)]).lower()}"


def mig_resource(profile: str) -> str:
    return f"nvidia.com/mig-{label_value(profile.replace('+', '.'))}"


def amd_partition_mode(gpu: Gpu) -> str:
    return label_value((gpu.view.partition_mode or "").lower().replace("/", "_"))


def label_value(text: str, space: str = "-") -> str:
    """Return the nearest valid label value. One invalid value would make the API server refuse them all."""
    words = re.sub(r"[^A-Za-z0-9_. -]", "", text).split()
    return space.join(words).strip("-_.")[:MAX_NAME_LENGTH].rstrip("-_.")


def label_key(key: str) -> str:
    prefix, _, name = key.partition("/")
    return f"{prefix}/{label_value(name)}"
