"""The table `[repair_limits]` of config.toml."""

from pydantic import Field

from gpuyard.batch.config.kubernetes import Table
from gpuyard.health.repair_policy import Policy


class RepairLimits(Table):
    at_once: int = Field(default=2, ge=1, le=200)
    """How many nodes may reset a GPU or reboot at one time. As many more may be draining for that."""
    tries: int = Field(default=Policy.tries, ge=1)
    """The most resets and reboots for one card in 7 days. After them it stays out."""
    relapse_hours: float = Field(default=Policy.relapse_hours, ge=0, le=8760)
    """A card that fails again this soon after its repair stays out."""
    breaker_percent: float = Field(default=25, ge=0, le=100)
    """The circuit breaker stops all repair when this share of the GPU nodes, and at least 3, have a new fault
    within `breaker_minutes`. With fewer than 3 nodes, it counts GPUs."""
    breaker_minutes: float = Field(default=10, ge=0, le=10080)
    """With 0, the circuit breaker never opens."""
