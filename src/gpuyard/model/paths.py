"""What gpuyard keeps on a host that it prepares."""

STATE = "/var/lib/gpuyard"
JOURNAL = f"{STATE}/journal"
VGPUS = f"{STATE}/vgpus.json"
CUSTOM_DRIVER = f"{STATE}/custom-driver"
BOOT_SCRIPT = "/usr/local/sbin/gpuyard-gpus"
BOOT_UNIT = "gpuyard-gpus.service"
AGENT_UNIT = "gpuyard-agent.service"
# These two are gone after a reboot.
REBOOT_DUE = "/run/gpuyard/reboot-due"
MAINTENANCE = "/run/gpuyard/maintenance"
