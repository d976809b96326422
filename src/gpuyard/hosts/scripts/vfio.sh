# shellcheck shell=sh
# Passthrough.

driver_of() { if [ -e "$PCI/$1/driver" ]; then basename "$(readlink "$PCI/$1/driver")"; fi; }

# vfio_bind ADDRESS VENDOR:DEVICE. Addresses shift when a card is added, so the ids must still match.
vfio_bind() {
  [ -e "$PCI/$1" ] || fail "$1 is gone; run gpuyard apply again"
  ids=$(cut -c 3- "$PCI/$1/vendor"):$(cut -c 3- "$PCI/$1/device")
  [ "$ids" = "$2" ] || fail "$1 is now $ids, not $2; run gpuyard apply again"
  [ "$(driver_of "$1")" != vfio-pci ] || return 0
  [ -e "$PCI/$1/iommu_group" ] || fail "$1 has no IOMMU group; see gpuyard doctor"
  modprobe vfio-pci
  echo vfio-pci > "$PCI/$1/driver_override"
  if [ -e "$PCI/$1/driver" ]; then echo "$1" > "$PCI/$1/driver/unbind"; fi
  echo "$1" > /sys/bus/pci/drivers_probe
  # The probe reports success even when vfio-pci declines.
  [ "$(driver_of "$1")" = vfio-pci ] || fail "vfio-pci did not take $1; see the kernel's log"
}

vfio_release() {
  [ "$(driver_of "$1")" = vfio-pci ] || return 0
  # Unbinding would wait for the virtual machine for ever.
  # shellcheck disable=SC2046
  must_be_idle "$1" $(vfio_nodes "$PCI/$1")
  echo > "$PCI/$1/driver_override"
  echo "$1" > "$PCI/$1/driver/unbind"
  echo "$1" > /sys/bus/pci/drivers_probe
}
