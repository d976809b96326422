"""Where gpuyard keeps things: on a host that it prepares, and for the user who runs it."""

import os
from pathlib import Path

from gpuyard.common.environment import user_state_folder

STATE = "/var/lib/gpuyard"
JOURNAL = f"{STATE}/journal"
VGPUS = f"{STATE}/vgpus.json"
CUSTOM_DRIVER = f"{STATE}/custom-driver"
BUNDLED_PACKAGES = f"{STATE}/packages"
BOOT_SCRIPT = "/usr/local/sbin/gpuyard-gpus"
BOOT_UNIT = "gpuyard-gpus.service"
AGENT_UNIT = "gpuyard-agent.service"
# These two are gone after a reboot.
REBOOT_DUE = "/run/gpuyard/reboot-due"
MAINTENANCE = "/run/gpuyard/maintenance"
AGENT_CONFIG = "/etc/gpuyard/agent.toml"


def user_state() -> Path:
    return Path(user_state_folder())


def host_root() -> Path:
    """Return where the machine's root folder is mounted, which is not `/` when gpuyard runs in a pod."""
    return Path(os.environ.get("GPUYARD_HOST_MOUNT") or "/")


def as_on_host(path: Path) -> Path:
    return "/" / path.relative_to(host_root()) if path.is_relative_to(host_root()) else path


def on_host(path: str) -> Path:
    return host_root() / path.lstrip("/")
