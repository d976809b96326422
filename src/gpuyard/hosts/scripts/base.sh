# shellcheck shell=sh
export LC_ALL=C PATH=/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin
PCI=/sys/bus/pci/devices

fail() { printf '%s\n' "$*" >&2; exit 1; }
has() { command -v "$1" > /dev/null; }
is_booted() { [ -d /run/systemd/system ]; }

reboot_due() {
  is_booted || return 0
  mkdir -p /run/gpuyard
  printf '%s\n' "$1" >> /run/gpuyard/reboot-due
}

# wait_for SECONDS COMMAND...
wait_for() {
  deadline=$(($(date +%s) + $1))
  shift
  until "$@"; do
    [ "$(date +%s)" -lt "$deadline" ] || return 1
    sleep 0.2
  done
}

# Runs a command so that its failure is counted and stops nothing else.
failures=0
attempt() {
  set +e
  (set -e; "$@")
  # shellcheck disable=SC2181
  [ $? = 0 ] || failures=$((failures + 1))
  set -e
}

# The processes that have any of these device nodes open.
holders_of() {
  for node; do
    # shellcheck disable=SC2010
    ls -l /proc/[0-9]*/fd 2> /dev/null | grep -E "^/proc/[0-9]+/fd:\$|-> $node\$" | grep -B1 -e '->' |
      sed -n 's|^/proc/\([0-9]*\)/fd:$|\1|p'
  done | sort -un | while read -r pid; do
    name=$(tr -cd '[:print:]' < "/proc/$pid/comm") || continue
    # The fabric's own services hold every GPU, and allow its instances to change.
    case $name in nv-fabricmanag* | nvidia-imex) ;; *) printf '%s (pid %s) ' "$name" "$pid" ;; esac
  done
}

# must_be_idle WHAT NODE...
must_be_idle() {
  what=$1
  shift
  users=$(holders_of "$@")
  [ -z "$users" ] || fail "$what is in use by ${users% }; end that first"
}

# The nodes through which a virtual machine holds the device at this sysfs path.
vfio_nodes() {
  if [ -e "$1/iommu_group" ]; then echo "/dev/vfio/$(basename "$(readlink "$1/iommu_group")")"; fi
  for node in "$1"/vfio-dev/*; do
    if [ -e "$node" ]; then echo "/dev/vfio/devices/${node##*/}"; fi
  done
}
