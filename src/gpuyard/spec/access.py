"""The keys that several platforms' tables have, for what `up` sets up."""

from gpuyard.spec.fields import Line, Table, Texts

ANYWHERE = "0.0.0.0/0"


class Firewall(Table):
    allowed_sources: Texts = [ANYWHERE]
    """The IPv4 ranges from which the cluster's API and the queue may be reached. Both need credentials."""


class ImageRegistry(Table):
    image_registry: Line | None = None
    """A registry and path that the nodes can pull from, to which `up` pushes gpuyard's images. Without it, a
    pod in the cluster serves them."""
