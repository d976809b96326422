"""What the planners of a node get besides the host's facts."""

from dataclasses import dataclass
from functools import partial

from gpuyard.bundle.contents import Bundle
from gpuyard.common import paths
from gpuyard.formation.roster import Member, Roster
from gpuyard.hosts.plan.steps import Upload
from gpuyard.spec.kubernetes import Kubernetes

_INCOMING = f"{paths.STATE}/incoming"


@dataclass(frozen=True)
class NodeContext:
    settings: Kubernetes
    roster: Roster
    member: Member
    bundle: Bundle
    architecture: str

    @property
    def version(self) -> str:
        return self.bundle.contents.kubernetes

    def programs(self, *names: str) -> tuple[Upload, ...]:
        return tuple(
            Upload(f"{_INCOMING}/{name}", partial(self.bundle.program, name, self.architecture))
            for name in names
        )


def image_upload(bundle: Bundle, name: str, architecture: str) -> Upload:
    return Upload(f"{_INCOMING}/{name.replace('/', '_')}.tar", partial(bundle.image, name, architecture))


def installation(folder: str, uploads: tuple[Upload, ...]) -> tuple[str, ...]:
    return ("install_programs", folder, *(each.destination for each in uploads))
