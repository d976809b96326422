"""The distribution's packages that nodes need. Their names are the same on every supported system."""

from gpuyard.hosts.journal import Undo
from gpuyard.hosts.plan.steps import PlanDraft, Step
from gpuyard.spec.schema import ClusterSpec

_PROGRAMS = {"nftables": "nft", "keepalived": "keepalived"}


def system_packages(spec: ClusterSpec) -> list[str]:
    """List all that any host of the spec may need."""
    return ["nftables", *(["keepalived"] if spec.kubernetes.virtual_ip else [])]


def require_package(draft: PlanDraft, package: str, reason: str) -> None:
    calls, undo = (("install_packages", package),), Undo(stays=f"{package} stays installed")
    step = Step(package, f"Install {package}", reason, calls=calls, undo=undo)
    draft.add(step, needed=not draft.facts.has_program(_PROGRAMS[package]))
