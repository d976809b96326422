"""The files that a survey reads besides the GPUs' own, as patterns from the root folder."""

from gpuyard.common import paths
from gpuyard.common.errors import CaptureError
from gpuyard.hardware.snapshot.collect import NVIDIA_PROC, PCI_DEVICES
from gpuyard.hardware.snapshot.tree import FileTree

RANCHER_FOLDERS = "var/lib/rancher/*/agent/etc/containerd"
# In device-plugins and plugins_registry.
KUBELET_SOCKETS = "var/lib/kubelet/*plugins*/*.sock"
DEFAULT_CONTAINERD_CONFIG = "/etc/containerd/config.toml"
TKGI_CONTAINERD_CONFIG = "/var/vcap/jobs/containerd/config/config.toml"
MICROK8S_CONTAINERD_CONFIG = "/var/snap/microk8s/current/args/containerd.toml"
K0S_CONTAINERD_CONFIG = "/etc/k0s/containerd.toml"
K0S_DROP_IN = "/etc/k0s/containerd.d/gpuyard.toml"
ROSTER = f"{paths.STATE}/cluster.json"
TOOLKIT_CONFIG = "/etc/nvidia-container-runtime/config.toml"
# Where a containerd that is not running may have its config.
CONTAINERD_CONFIGS = (
    *(f"/{RANCHER_FOLDERS}/config.toml", MICROK8S_CONTAINERD_CONFIG, K0S_CONTAINERD_CONFIG),
    *(TKGI_CONTAINERD_CONFIG, DEFAULT_CONTAINERD_CONFIG),
)

_TYPE_FILES = [f"mdev_supported_types/*/{name}" for name in ("name", "available_instances", "description")]

# Short texts from the kernel.
TEXTS = (
    *(f"{PCI_DEVICES}/*/{name}" for name in ("resource", "boot_vga", "nvidia/c*_vgpu_type*", *_TYPE_FILES)),
    *("proc/cmdline", "proc/modules", "proc/sys/kernel/osrelease", "proc/sys/kernel/random/boot_id"),
    f"{NVIDIA_PROC}/params",
    "sys/module/module/parameters/sig_enforce",
)
# Files that are needed byte for byte.
FILES = (
    *("etc/os-release", "usr/lib/os-release", "sys/firmware/efi/efivars/SecureBoot-*"),
    *("etc/apt/sources.list", "etc/apt/sources.list.d/*.list", "etc/apt/sources.list.d/*.sources"),
    *(f"etc/{folder}/*gpuyard*" for folder in ("apt/preferences.d", "apt/auth.conf.d", "yum.repos.d")),
    *(f"etc/{folder}/*gpuyard*" for folder in ("modprobe.d", "default/grub.d", "systemd/system")),
    *(f"etc/{folder}/*gpuyard*" for folder in ("modules-load.d", "security/limits.d")),
    *("etc/systemd/system/*.d/gpuyard*", "etc/crio/crio.conf"),
    *("etc/crio/crio.conf.d/*.toml", "etc/crio/crio.conf.d/*.conf", "etc/rancher/*/config.yaml.d/*gpuyard*"),
    *(f"{RANCHER_FOLDERS}/config*.toml", f"{RANCHER_FOLDERS}/config*.tmpl"),
    *(path[1:] for path in (*CONTAINERD_CONFIGS, K0S_DROP_IN)),
    *("etc/containerd/conf.d/*.toml", TOOLKIT_CONFIG[1:]),
    *("etc/cdi/*.yaml", "etc/cdi/*.json", "run/cdi/*.yaml", "run/cdi/*.json"),
    *(path[1:] for path in (paths.BOOT_SCRIPT, paths.VGPUS, paths.CUSTOM_DRIVER, paths.REBOOT_DUE)),
    paths.AGENT_CONFIG[1:],
    f"{paths.JOURNAL[1:]}/*/step.json",
)
# A node's files. They name the site's hosts and addresses, so snapshots leave them out.
NODE_FILES = (
    *(ROSTER[1:], "etc/gpuyard/kubeadm.yaml", "etc/gpuyard/pod-network", "etc/gpuyard/etcd"),
    *("etc/gpuyard/keepalived.conf", "etc/sysctl.d/*gpuyard*"),
    *(f"etc/systemd/system/{name}.service" for name in ("containerd", "kubelet")),
    *(f"usr/local/sbin/gpuyard-{name}" for name in ("pod-network", "control-plane")),
)
LINKS = (f"{PCI_DEVICES}/*/*-*-*-*-*/mdev_type", f"{PCI_DEVICES}/*/*-*-*-*-*/iommu_group")
FOLDERS = ("sys/firmware/acpi/tables", "run/systemd/system", "dev/char", "var/lib/kubelet/device-plugins")
# Entries of which only the presence matters.
NODES = (
    f"{paths.BUNDLED_PACKAGES[1:]}/*/Packages",
    *("sys/firmware/acpi/tables/DMAR", "sys/firmware/acpi/tables/IVRS", "etc/default/grub"),
    *("dev/char/195:*", "etc/apt/keyrings/gpuyard-*", KUBELET_SOCKETS),
    *(f"{paths.JOURNAL[1:]}/*/done", paths.MAINTENANCE[1:], "opt/cni/bin/*"),
)
# What other tools' captures hold in place of the above.
CAPTURED = (*(f"sys/class/mdev_bus/*/{name}" for name in _TYPE_FILES), "proc/version", "dmesg*")


def read(tree: FileTree, path: str) -> bytes | None:
    """Read a file from a survey. Return None if it is missing, or is a link that leads outside."""
    try:
        return tree.bytes_at(tree.resolve(path))
    except CaptureError:
        return None


def matches(tree: FileTree, pattern: str) -> list[str]:
    try:
        return list(tree.glob(pattern.lstrip("/")))
    except CaptureError:
        return []
