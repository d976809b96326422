# shellcheck shell=sh
# vGPUs. PARENT is the GPU or one of its virtual functions; TYPE is as in nvidia-233.

has_functions() { [ "$(cat "$PCI/$1/sriov_numvfs")" != 0 ]; }

try_functions() {
  if [ -x /usr/lib/nvidia/sriov-manage ]; then
    /usr/lib/nvidia/sriov-manage -e "$1" || :
  else
    cat "$PCI/$1/sriov_totalvfs" > "$PCI/$1/sriov_numvfs" || :
  fi
  has_functions "$1" || { sleep 2; false; }
}

# sriov-manage fails while the manager is starting, and its exit status can hide that.
enable_functions() {
  has_functions "$1" || wait_for 60 try_functions "$1" ||
    fail "$1 has no virtual functions; turn on SR-IOV and ARI in the firmware"
}

disable_functions() {
  has_functions "$1" || return 0
  for mdev in "$PCI/$1"/virtfn*/*-*-*-*-*; do
    [ ! -e "$mdev" ] || fail "$1 still has the vGPU ${mdev##*/}, which gpuyard did not make; remove it first"
  done
  if grep -qsvx 0 "$PCI/$1"/virtfn*/nvidia/current_vgpu_type; then
    fail "$1 still has a vGPU that gpuyard did not make; remove it first"
  fi
  if [ -x /usr/lib/nvidia/sriov-manage ]; then /usr/lib/nvidia/sriov-manage -d "$1"; else echo 0 > "$PCI/$1/sriov_numvfs"; fi
}

# vGPUs that are made at the same time have crashed hosts.
lock_vgpus() {
  mkdir -p /run/gpuyard
  (umask 077; : >> /run/gpuyard/vgpu.lock)
  exec 8> /run/gpuyard/vgpu.lock
  flock 8
}

has_types() { [ -d "$PCI/$1/mdev_supported_types" ] || [ -e "$PCI/$1/nvidia/current_vgpu_type" ]; }

# vgpu_create PARENT TYPE UUID
vgpu_create() (
  lock_vgpus
  wait_for 60 has_types "$1" || fail "$1 offers no vGPU types; see gpuyard doctor"
  current=$PCI/$1/nvidia/current_vgpu_type
  if [ -e "$current" ]; then
    [ "$(cat "$current")" != 0 ] || echo "${2#nvidia-}" > "$current" || :
    [ "$(cat "$current")" = "${2#nvidia-}" ] || fail "$1 did not take a vGPU of type $2; the GPU may be full"
  else
    [ -e "$PCI/$1/$3" ] || echo "$3" > "$PCI/$1/mdev_supported_types/$2/create" || :
    [ -e "$PCI/$1/$3" ] || fail "$1 did not take a vGPU of type $2; the GPU may be full"
  fi
)

# vgpu_remove PARENT TYPE UUID
# shellcheck disable=SC2046
vgpu_remove() (
  lock_vgpus
  current=$PCI/$1/nvidia/current_vgpu_type
  if [ -e "$PCI/$1/$3" ]; then
    must_be_idle "the vGPU $3" $(vfio_nodes "$PCI/$1/$3")
    echo 1 > "$PCI/$1/$3/remove"
  elif [ "$(cat "$current" 2> /dev/null)" = "${2#nvidia-}" ]; then
    must_be_idle "the vGPU on $1" $(vfio_nodes "$PCI/$1")
    echo 0 > "$current"
    [ "$(cat "$current")" = 0 ] || fail "the vGPU on $1 could not be removed"
  fi
)

# set_ecc ADDRESS Enabled|Disabled
set_ecc() {
  if [ "$2" = Enabled ]; then nvidia-smi -i "$1" -e 1; else nvidia-smi -i "$1" -e 0; fi
  [ "$(nvidia-smi -i "$1" --query-gpu=ecc.mode.pending --format=csv,noheader)" = "$2" ] || fail "$1 did not take the ECC setting"
}
