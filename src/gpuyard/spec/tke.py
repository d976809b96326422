"""The settings for Tencent TKE."""

from typing import Literal

from gpuyard.spec.access import Firewall
from gpuyard.spec.fields import Line, Table, Texts, Url, Version


class Tke(Firewall):
    """A cluster on Tencent TKE."""

    region: Line
    """Its region, such as ap-guangzhou."""
    cluster: Line | None = None
    """The id of one that exists, such as cls-1a2b3c4d. Without it, gpuyard makes a managed cluster."""
    vpc: Line | None = None
    """The id of its VPC, for new machines. Without this key and `cluster`, gpuyard makes a network."""
    subnets: dict[str, Line] = {}
    """The id of a subnet for each zone, for new machines."""
    security_groups: Texts = []
    """The ids of new machines' security groups."""
    key_pair: Line | None = None
    """The id of the SSH key that the machines get."""
    kubernetes: Version | None = None
    """The Kubernetes version of a new cluster, by default TKE's newest. It must be later than 1.8."""
    masters: Line | None = None
    """The instance type of its masters, if you deploy them yourself. They can't have GPUs."""
    endpoint: Url | None = None
    """In place of https://tke.tencentcloudapi.com, such as https://tke.intl.tencentcloudapi.com."""


class TkePool(Table):
    """A pool's settings on TKE."""

    mode: Literal["node-pool", "instances"] = "node-pool"
    """Whether new machines come as a node pool or as single instances."""
    existing: Texts = []
    """The ids of instances to add, in place of `nodes`. Their operating system is reinstalled."""
    disk_type: Line = "CLOUD_PREMIUM"
    """The type of new machines' system disk."""
    cuda_file: Line | None = None
    """The name of CUDA's installer, where gpuyard does not know it."""
    cudnn_file: Line | None = None
    """The name of cuDNN's archive, where gpuyard does not know it."""
