"""`GpuSampler`: reads the GPUs of all vendors, on this machine or in a snapshot that stands in for it."""

import logging
from collections.abc import Sequence

from gpuyard.catalog.vendors import Vendor
from gpuyard.common.errors import GpuyardError
from gpuyard.common.paths import host_root
from gpuyard.hardware.inventory import Gpu
from gpuyard.hardware.sampling.pause import may_sample
from gpuyard.hardware.sampling.samples import Extras, GpuSample, VendorSampler
from gpuyard.hardware.snapshot.collect import locate
from gpuyard.hardware.snapshot.tree import FolderTree, mounted
from gpuyard.hardware.source import open_source
from gpuyard.hardware.vendors.table import VENDORS

log = logging.getLogger(__name__)


class GpuSampler:
    def __init__(self, snapshot: str | None) -> None:
        self._snapshot = snapshot
        self._samplers: dict[Vendor, VendorSampler] = {}
        self._problems: dict[Vendor, str] = {}

    def read(self, gpus: Sequence[Gpu], extras: Extras) -> dict[str, GpuSample]:
        """It may block while a driver hangs. A GPU that gives no sample is left out."""
        samples: dict[str, GpuSample] = {}
        if not (self._snapshot or may_sample()):
            return samples
        for vendor in {gpu.vendor for gpu in gpus}:
            try:
                samples |= self._sampler(vendor).read([gpu for gpu in gpus if gpu.vendor == vendor], extras)
                self._problems.pop(vendor, None)
            except (GpuyardError, OSError) as error:
                if self._problems.get(vendor) != str(error):
                    log.warning("the GPUs' load can't be read: %s", error)
                self._problems[vendor] = str(error)
        return samples

    def close(self) -> None:
        """Let go of the drivers, until the next reading."""
        for sampler in list(self._samplers.values()):
            sampler.close()

    def _sampler(self, vendor: Vendor) -> VendorSampler:
        if vendor not in self._samplers:
            if self._snapshot:
                tree = open_source(self._snapshot)
                self._samplers[vendor] = VENDORS[vendor].sampler(mounted(tree, *locate(tree)), None)
            else:
                self._samplers[vendor] = VENDORS[vendor].sampler(FolderTree(host_root()), host_root())
        return self._samplers[vendor]
