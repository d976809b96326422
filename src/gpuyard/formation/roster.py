"""The record of a cluster's members, of which each member keeps a copy."""

import re
from typing import Annotated

from pydantic import BaseModel, Field

from gpuyard.common.files import parsing_record
from gpuyard.hosts.survey.facts import Facts
from gpuyard.hosts.survey.manifest import ROSTER
from gpuyard.spec.kubernetes import PodNetwork

VERSION = 1
_NODE_NAME = r"[a-z0-9]([a-z0-9-]*[a-z0-9])?(\.[a-z0-9]([a-z0-9-]*[a-z0-9])?)*"
_LONGEST_NAME = 63

# One host's copy goes into other hosts' config files, so it must not be able to add lines to them.
_Address = Annotated[str, Field(pattern=r"^[0-9.]+(/[0-9]+)?$")]


def is_node_name(name: str) -> bool:
    return (
        bool(re.fullmatch(_NODE_NAME, name))
        and len(name) <= _LONGEST_NAME
        and not name.startswith("localhost")
    )


class Member(BaseModel, frozen=True):
    host: str
    """As the spec names it, so that it can be reached once the spec no longer does."""
    node: Annotated[str, Field(pattern=f"^{_NODE_NAME}$")]
    address: _Address
    link: _Address
    """The subnet of its address."""
    mtu: int
    pods: _Address | None
    """Its pods' range. None where another network plugin hands those out."""
    is_control_plane: bool


class Roster(BaseModel, frozen=True):
    version: int = VERSION
    name: str
    id: str
    generation: int
    """Of two copies, the higher counts. A host that was down during a change has an older one."""
    endpoint: str | None
    """The API's stable `address:port`. None for a cluster that gpuyard only joins hosts to."""
    pod_network: PodNetwork
    pod_subnet: str
    service_subnet: str
    members: tuple[Member, ...]

    @property
    def control_plane(self) -> list[Member]:
        return [member for member in self.members if member.is_control_plane]

    def member(self, node: str) -> Member | None:
        return next((member for member in self.members if member.node == node), None)

    def as_text(self) -> str:
        return self.model_dump_json(indent=1) + "\n"


def read_roster(facts: Facts) -> Roster | None:
    if not (text := facts.content(ROSTER)):
        return None
    with parsing_record(text, ROSTER, VERSION, "copy it from another host of the cluster") as stored:
        return Roster.model_validate(stored)
