"""The key for the firewall that `up` sets up, which several platforms' tables have."""

from gpuyard.spec.fields import Table, Texts

ANYWHERE = "0.0.0.0/0"


class Firewall(Table):
    allowed_sources: Texts = [ANYWHERE]
    """The IPv4 ranges from which the cluster's API and the queue may be reached. Both need credentials."""
