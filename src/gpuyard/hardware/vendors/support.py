"""What gpuyard must know of a vendor to find its GPUs and to give them to jobs and pods."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from gpuyard.hardware.inventory import DriverReport, Gpu
from gpuyard.hardware.pci import PciFunction
from gpuyard.hardware.sampling.samples import VendorSampler
from gpuyard.hardware.snapshot.collect import Snapshot
from gpuyard.hardware.snapshot.tree import FileTree

Variables = dict[str, str]


@dataclass(frozen=True)
class VendorSupport:
    read_driver: Callable[[Snapshot, list[PciFunction]], DriverReport]
    """Describes the GPUs that the driver holds, or may hold, with their device nodes and faults."""
    processes: Callable[[Sequence[Gpu], Path], dict[str, set[int]]]
    """Gives, by id, the pids that compute on each GPU. One that it can't tell of is left out.

    NVIDIA's and AMD's drivers may give the host's pids, even to a caller in a container.
    """
    sampler: Callable[[FileTree, Path | None], VendorSampler]
    """Makes a sampler from a machine's files and its root folder. A snapshot has no root folder."""
    show: Callable[[list[str], list[str] | None, Mapping[str, str]], Variables]
    """Gives the variables that show a job its GPUs, from their indices, UUIDs and the job's environment."""
    hide: Variables
    """The variables that hide all the vendor's GPUs from a job."""
    also_obeyed: tuple[str, ...] = ()
    """Further variables that select its GPUs, which a job must not inherit."""
    shared_nodes: tuple[str, ...] = ()
    """The nodes under /dev that every container with one of its GPUs gets, where they exist."""
    required_nodes: tuple[str, ...] = ()
    """Those of the shared nodes without which no GPU is offered to pods."""
