"""Planning the move to a pinned kernel. It is booted once on trial, so a reset brings the old one back."""

from gpuyard.common.errors import RefusedError
from gpuyard.hosts.journal import Undo, action
from gpuyard.hosts.plan import modules
from gpuyard.hosts.plan.steps import DRIVER, KEEP_KERNEL, KERNEL, PlanDraft, Step
from gpuyard.hosts.plan.undo import unverified_entries
from gpuyard.hosts.survey.facts import Facts

_COMPANIONS = ("linux-headers-", "linux-modules-extra-", "linux-modules-nvidia-")


def is_other_kernel(draft: PlanDraft) -> bool:
    return draft.pool.kernel not in (None, draft.facts.kernel) and not draft.facts.is_chroot


def plan_keeping(draft: PlanDraft) -> None:
    keys = [entry.record.key for entry in draft.facts.journal if entry.record.key in (KERNEL, KEEP_KERNEL)]
    if (kernel := draft.pool.kernel) and kernel == draft.facts.kernel:
        step = Step(
            KEEP_KERNEL, f"Boot {kernel} from now on", "it has booted", calls=(("boot_kernel", kernel),)
        )
        draft.add(step, needed=keys[-1:] == [KERNEL])


def plan_kernel(draft: PlanDraft, is_first: bool = False) -> None:
    """It `is_first` on a host without a working driver, which is then built for the new kernel alone."""
    facts, new = draft.facts, draft.pool.kernel
    if not (new and is_other_kernel(draft)):
        return
    if is_first:
        draft.note(f"its other steps are planned once it runs {new}")
    # With two changes at once, a failure would not say which to take back.
    elif draft.plan.step(DRIVER) or any(each.record.key == DRIVER for each in unverified_entries(facts)):
        draft.note(f"the kernel {new} follows once the driver has passed verify")
        return
    if facts.is_surveyed and not facts.has_program(draft.packages.boot_tool):
        raise RefusedError(f"it does not boot through GRUB; install and boot the kernel {new} yourself")
    old, packages = modules.kernel_of(draft), _packages(draft, new)
    calls = (
        # Installing a kernel would make it the default.
        ("boot_kernel", old),
        ("install_packages", *packages),
        ("build_modules", new),
        *([("expect_nvidia_module", new)] if facts.installed_nvidia else []),
        ("boot_kernel", old),
        ("boot_kernel_once", new),
    )
    stays = f"the kernel {new} stays installed, and GRUB is set to boot {old} and not the newest"
    step = Step(
        KERNEL,
        f"Install the kernel {new}, and boot it once",
        f"it runs {old}",
        calls=calls,
        undo=Undo(after=(action("boot-kernel", old),), stays=stays, disrupts=True, needs_reboot=True),
        needs_reboot=True,
        disrupts=True,
        on_failure=(("remove_unfinished", *packages), ("boot_kernel", old)),
    )
    draft.add(step, needed=step.title not in facts.reboot_reasons)


def _packages(draft: PlanDraft, new: str) -> list[str]:
    """The kernel, with the headers and modules of each kind that the running one has."""
    facts = draft.facts
    if draft.packages.format == "rpm":
        headers = draft.packages.headers_package(new)
        image = headers.removesuffix("-devel")
        return [f"{name}-{new}" for name in (image, headers) if name == image or name in facts.packages]
    return [f"linux-image-{new}", *(f"{name}{new}" for name in _companions(facts))]


def _companions(facts: Facts) -> list[str]:
    own = (name for name in facts.packages if name.startswith(_COMPANIONS))
    return [name.removesuffix(facts.kernel or "") for name in own if name.endswith(f"-{facts.kernel}")]
