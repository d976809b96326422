"""The settings for Google's GKE and GCE."""

from typing import Annotated, Literal

from pydantic import Field

from gpuyard.spec.access import Firewall
from gpuyard.spec.fields import Line, Table, Url


class _Google(Firewall):
    project: Line
    """The project's id."""
    service_account: Line | None = None
    """The machines' service account, with the `cloud-platform` scope. Without it, a GCE instance has none."""
    compute_endpoint: Url | None = None
    """In place of https://compute.googleapis.com."""


class Gke(_Google):
    """A Standard cluster on GKE. It is made if it does not exist."""

    location: Line
    """Its zone or region."""
    cluster: Line | None = None
    """Its name, if that is not the spec's."""
    network: Line | None = None
    """The name or path of a VPC network that exists. Without it, a new cluster gets a network of its own."""
    subnetwork: Line | None = None
    """The name or path of a subnetwork of that network."""
    endpoint: Url | None = None
    """In place of https://container.googleapis.com."""


class GkePool(Table):
    """A pool's settings on GKE."""

    driver: Literal["default", "latest", "none"] = "default"
    """The driver that GKE installs; it takes no pin. `latest` needs Container-Optimized OS."""
    sharing: Literal["time", "mps"] | None = None
    """How several containers share a GPU. Time-sharing can go with MIG."""
    clients: Annotated[int, Field(ge=2, le=48)] | None = None
    """How many of them may."""
    accelerator: Line | None = None
    """Google's name for the card, such as nvidia-gb200, for a machine type that gpuyard does not know."""


class Gce(_Google):
    """Instances on Compute Engine."""

    zone: Line
    """The zone of the pools that name none."""
    network: Line = "default"
    """The VPC network's name or path. Without this key and the next, `up` makes a network."""
    subnetwork: Line | None = None
    """The subnetwork's name or path."""
    public_ip: bool | None = None
    """Whether each instance has an external address. Unset, new ones get none, and others keep theirs. With
    false, `up` gives the cluster none either, and must run inside the network."""
