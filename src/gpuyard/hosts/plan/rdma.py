"""Planning InfiniBand and RoCE for jobs that span hosts: the modules, locked memory and GPUDirect."""

from gpuyard.common.text import listed
from gpuyard.hardware.pci import PciFunction
from gpuyard.hardware.rdma import RdmaPort
from gpuyard.hosts.journal import Undo, action, calls_for
from gpuyard.hosts.plan import modules
from gpuyard.hosts.plan.package_managers import OWN_FILE
from gpuyard.hosts.plan.steps import PlanDraft, Step
from gpuyard.hosts.survey.facts import Facts, kernel_order

PEER_MEMORY = "nvidia_peermem"
GPUDIRECT_FIX = "use NVIDIA's open module with Linux 5.12 or later, or install NVIDIA's DOCA-OFED"

_MELLANOX = "15b3"
_INFINIBAND_CLASSES = ("0207", "0c06")
_ETHERNET = "0200"
_DRIVERS = {"mlx5_core": "mlx5_ib", "mlx4_core": "mlx4_ib"}
_FIRST_WITH_DMA_BUF = [5, 12]
_LIMITS = "* - memlock unlimited\nroot - memlock unlimited\n"


def rdma_cards(facts: Facts) -> list[PciFunction]:
    """List the functions that can do RDMA, whether or not their modules are loaded yet."""
    with_ports = {port.address for port in facts.inventory.rdma_ports}
    return [
        each
        for each in facts.inventory.functions
        if (
            each.class_id in _INFINIBAND_CLASSES
            or (each.vendor_id, each.class_id) == (_MELLANOX, _ETHERNET)
            or each.address in with_ports
        )
        and each not in facts.switch_bridges
        and each.driver != "vfio-pci"
    ]


def rdma_ports(facts: Facts) -> list[RdmaPort]:
    """List the ports that lead to other hosts. That of a software device has no card."""
    bridges = {each.address for each in facts.switch_bridges}
    return [port for port in facts.inventory.rdma_ports if port.address not in bridges]


def rdma_modules(facts: Facts) -> list[str]:
    """List the modules through which programs reach the cards."""
    drivers = sorted({_DRIVERS[each.driver] for each in rdma_cards(facts) if each.driver in _DRIVERS})
    return [*drivers, "ib_uverbs", "ib_umad", "rdma_ucm"]


def limited_runtime(facts: Facts) -> dict[str, str] | None:
    """Return a container runtime whose containers can't lock the memory that RDMA registers."""
    runtimes = (each for each in facts.daemons if each.get("name") in ("containerd", "crio"))
    limited = (each for each in runtimes if each.get("memlock", "unlimited") != "unlimited")
    # The containerd that dockerd starts runs no pods.
    return next((each for each in limited if "run/docker/" not in each.get("config", "")), None)


def has_dma_buf(facts: Facts) -> bool:
    """Whether NVIDIA's driver can share GPU memory with a network card through the kernel alone."""
    is_open = facts.installed_nvidia is not None and facts.installed_nvidia.flavour == "open"
    return is_open and kernel_order(facts.kernel or "")[:2] >= _FIRST_WITH_DMA_BUF


def plan_rdma(draft: PlanDraft) -> None:
    facts = draft.facts
    if not (rdma_cards(facts) or rdma_ports(facts)):
        return
    names = rdma_modules(facts)
    # Its GPUs still work without them, so the host is not refused.
    if (missing := facts.missing_modules(*names)) and not modules.extra_modules_package(draft):
        draft.note(f"its kernel has no {listed(missing, 'or')}, so jobs can't use InfiniBand or RoCE")
        return
    modules.require_modules(draft, *names)
    _load(draft, names)
    _allow_locked_memory(draft)
    if facts.gpus_of("nvidia") and facts.installed_nvidia and not has_dma_buf(facts):
        _plan_peer_memory(draft)


def _load(draft: PlanDraft, names: list[str]) -> None:
    change = draft.file("/etc/modules-load.d/gpuyard-rdma.conf", OWN_FILE + "\n".join([*names, ""]))
    draft.add(
        Step("rdma", "Load the RDMA modules at each boot", "it has InfiniBand or RoCE cards", (change,))
    )
    unloaded = [name for name in names if not draft.facts.has_module(name)]
    reason = "programs can't reach the network cards without them"
    step = Step(
        "load-rdma",
        f"Load {listed(unloaded or names)}",
        reason,
        calls=(("modprobe", "-a", *names),),
        is_live=True,
    )
    draft.add(step, needed=bool(unloaded))


def _allow_locked_memory(draft: PlanDraft) -> None:
    reason = "RDMA fails if it can't lock the memory that it sends from"
    change = draft.file("/etc/security/limits.d/gpuyard-rdma.conf", OWN_FILE + _LIMITS)
    draft.add(Step("memlock", "Let users lock any amount of memory", reason, (change,)))
    if not (runtime := limited_runtime(draft.facts)):
        return
    if not (unit := runtime.get("unit")):
        draft.note(f"its {runtime['name']} limits the memory that containers can lock, which RDMA needs")
        return
    drop_in = f"/etc/systemd/system/{unit}.d/gpuyard-rdma.conf"
    change = draft.file(drop_in, f"{OWN_FILE}[Service]\nLimitMEMLOCK=infinity\n")
    restart = (action("reload-services"), action("restart-service", unit))
    title = f"Let containers lock any amount of memory, and restart {unit}"
    step = Step(
        "runtime-memlock", title, reason, (change,), calls_for(restart), Undo(after=restart), rolls_back=True
    )
    draft.add(step)


def _plan_peer_memory(draft: PlanDraft) -> None:
    # The module works only with the RDMA stack from NVIDIA's OFED.
    if not draft.facts.has_program("ofed_info"):
        if not draft.facts.has_module(PEER_MEMORY):
            draft.note(f"traffic between hosts can't use GPUDirect; {GPUDIRECT_FIX}")
        return
    call = ("modprobe", PEER_MEMORY)
    draft.at_boot.append(call)
    step = Step("gpudirect", f"Load {PEER_MEMORY}", "GPUDirect RDMA needs it", calls=(call,), is_live=True)
    draft.add(step, needed=not draft.facts.has_module(PEER_MEMORY))
