"""What `up` knows of a cluster by the time that the queue is installed on it."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

from gpuyard.common.json_types import Json
from gpuyard.remote.transport import Transport

HOSTS_AT_ONCE = 32


@dataclass(frozen=True)
class Host:
    node: str
    pool: str
    address: str
    """How the administrator's machine reaches it."""
    transport: Transport


@dataclass(frozen=True)
class Site:
    kubeconfig: Path
    """An administrator's. For a plan, it need not exist yet."""
    helm: Path
    image: str
    """gpuyard's own, as NAME:TAG."""
    job_image: str
    hosts: Sequence[Host] = ()
    """The control plane comes first. There are none where a platform manages the nodes."""
    address: str | None = None
    """A stable address in front of the hosts."""
    has_agent: bool = True
    values: Json = field(default_factory=dict)
    """Further values for the chart."""
