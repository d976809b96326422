"""Making one host's plan from its facts and its pool's settings."""

from collections import Counter
from collections.abc import Callable

from gpuyard.catalog.systems import System, find_system
from gpuyard.catalog.vendors import COMPUTE_DRIVERS
from gpuyard.common.errors import GpuyardError, RefusedError
from gpuyard.common.text import listed
from gpuyard.hosts.plan import kernel, runtime, services
from gpuyard.hosts.plan.amd_driver import AMD_DRIVER
from gpuyard.hosts.plan.context import PoolContext
from gpuyard.hosts.plan.passthrough import plan_passthrough
from gpuyard.hosts.plan.rdma import plan_rdma
from gpuyard.hosts.plan.steps import DRIVER, KERNEL, VERIFY, HostPlan, PlanDraft, Step
from gpuyard.hosts.plan.undo import unverified_entries
from gpuyard.hosts.plan.vendors import VENDOR_STEPS
from gpuyard.hosts.survey.facts import Facts
from gpuyard.hosts.vgpu.planning import plan_vgpu
from gpuyard.spec.schema import Pool

DRIVERS = (DRIVER, AMD_DRIVER, KERNEL)
"""The steps that go to one host first, and are then verified."""

_ARCHITECTURES = {"containers": ("x86_64", "aarch64"), "passthrough": ("x86_64",), "vgpu": ("x86_64",)}
_ASSUMED_SYSTEM = "ubuntu-24.04"


def plan_host(
    facts: Facts, context: PoolContext, plan_node: Callable[[PlanDraft], None] | None = None
) -> HostPlan:
    """Plan a host. `plan_node` adds what it needs to be a node of a cluster, ahead of the GPUs' steps."""
    pool = context.pool
    expected = f"; its pool expects {listed(pool.gpu)}" if pool.gpu else ""
    if not (facts.gpus or plan_node):
        return HostPlan(notes=[f"it has no GPU, and is left alone{expected}"])
    notes = []
    try:
        if facts.gpus:
            _check_cards(facts, pool)
        draft = PlanDraft(facts, _check_system(facts, pool), context)
        notes = draft.plan.notes
        if not facts.is_surveyed:
            draft.note("the capture does not say what is installed, so the host may not need every step")
        if not facts.os_name:
            draft.note(f"the capture has no etc/os-release, so {_ASSUMED_SYSTEM} is assumed")
        if plan_node:
            plan_node(draft)
        if facts.gpus:
            planners = {"containers": _plan_containers, "passthrough": plan_passthrough, "vgpu": plan_vgpu}
            planners[pool.use](draft)
        elif expected:
            draft.note(f"it has no GPU{expected}")
    except GpuyardError as error:
        return HostPlan(notes=notes, refusals=[str(error)])
    return draft.plan


def _check_cards(facts: Facts, pool: Pool) -> None:
    gpus = facts.gpus
    has_other_model = pool.gpu and any(not any(map(gpu.is_model, pool.gpu)) for gpu in gpus)
    if has_other_model or pool.gpus_per_node not in (None, len(gpus)):
        found = Counter(gpu.names[0] if gpu.names else gpu.label for gpu in gpus)
        models = listed(pool.gpu or ["GPU"], "or")
        expected = f"{pool.gpus_per_node} x {models}" if pool.gpus_per_node else models
        raise RefusedError(
            f"it has {listed(f'{count} x {name}' for name, count in found.items())}, "
            f"and its pool has {expected}; "
            "move it to another pool, or see `gpuyard doctor` if a card is missing"
        )
    if any(gpu.address is None for gpu in gpus):
        raise RefusedError("the capture has no PCI addresses; save one with `gpuyard snapshot`")


def _check_system(facts: Facts, pool: Pool) -> System:
    if facts.architecture not in (None, *_ARCHITECTURES[pool.use]):
        supported = listed(_ARCHITECTURES[pool.use])
        raise RefusedError(
            f"its CPU is {facts.architecture}, and {pool.use} hosts can be prepared only on {supported}"
        )
    system = find_system(facts.os_name or _ASSUMED_SYSTEM)
    if facts.is_surveyed and not facts.os_name:
        raise RefusedError("it has no /etc/os-release, so its system is unknown")
    if facts.is_surveyed and not facts.is_chroot and not facts.exists("run/systemd/system"):
        raise RefusedError(
            "it does not run systemd, which gpuyard's services need; for an image, use @chroot/PATH"
        )
    if uses := {entry.record.use for entry in facts.journal} - {pool.use}:
        raise RefusedError(f"it was prepared for {uses.pop()}; run `gpuyard undo --all` on it first")
    return system


def _plan_containers(draft: PlanDraft) -> None:
    facts = draft.facts
    kernel.plan_keeping(draft)
    if kernel.is_other_kernel(draft) and facts.gpus_of("nvidia") and not facts.installed_nvidia:
        kernel.plan_kernel(draft, is_first=True)
        return
    vendors = {vendor: steps for vendor, steps in VENDOR_STEPS.items() if facts.gpus_of(vendor)}
    for steps in vendors.values():
        steps.driver(draft)
    plan_rdma(draft)
    for gpu in facts.gpus:
        if gpu.problem and gpu.driver in COMPUTE_DRIVERS[gpu.vendor] and not gpu.view.partition_mode:
            draft.note(f"{gpu.id} can't take work: {gpu.problem}")
    if draft.pool.runtime.manage:
        runtime.plan_runtime(draft)
    for steps in vendors.values():
        if steps.partitions:
            steps.partitions(draft)
    if draft.pool.runtime.manage:
        for vendor, steps in vendors.items():
            steps.cdi(draft, vendor)
    # Otherwise a reboot would change the partitions, and the journal would not know how to change them back.
    services.plan_boot_service(draft, is_live=any(map(draft.plan.step, ("mig", "partitions"))))
    services.plan_agent(draft)
    kernel.plan_kernel(draft)
    keys = {
        *(entry.record.key for entry in unverified_entries(facts)),
        *(step.key for step in draft.plan.steps),
    }
    what = "kernel" if KERNEL in keys and DRIVER not in keys else "driver"
    step = Step(VERIFY, "Run a kernel on each GPU", f"the new {what} has not been seen to work", is_live=True)
    draft.add(step, needed=bool(keys & set(DRIVERS)))
