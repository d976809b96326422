# shellcheck shell=sh
# Reads a host and changes nothing. It prints sections, with headers like those of `head -v`.
# reading.py splits them into files, and facts.py interprets them. scripts/base.sh is loaded first.

section() { printf '\n==> @%s <==\n' "$1"; }
existing() { for path; do if [ -e "$path" ]; then printf '%s\n' "$path"; fi; done; }

texts() { echo; head -v -c 65536 "$@"; }
links() { section links; ls -ld "$@"; }
folders() { section folders; existing "$@"; }
nodes() { section nodes; existing "$@"; }

files() {
  for path; do
    if [ -f "$path" ] && [ -r "$path" ]; then
      section "file $path"
      head -c 1048577 "$path" | base64
    fi
  done
}

# PATTERN is expanded as a glob, and in no other way.
matching() {
  IFS=
  # shellcheck disable=SC2086
  files $1
  unset IFS
}

fact() {
  section "file /facts/$1"
  shift
  "$@" | base64
}

packages() {
  list_packages | grep -E 'nvidia|cuda|cudnn|rocm|amdgpu|nvlsm|infiniband-diags|^linux-(headers|modules-extra)|^kernel-(devel|modules)|^(dkms|gcc|make|curl|python3) '
}

repositories() {
  grep -rhE '^[^#]*(nvidia\.com|nvidia\.github\.io|radeon\.com)' --exclude='gpuyard-*' \
    --include='*.list' --include='*.sources' --include='*.repo' /etc/apt /etc/yum.repos.d | grep -oE 'https?://[^ ]+'
}

# A line for each installed kernel: its release, then the version and licence of its NVIDIA module.
kernels() {
  for folder in /lib/modules/*/kernel; do
    [ -d "$folder" ] || continue
    folder=${folder%/kernel}
    module=$(grep -m1 -oE '^[^:]*/nvidia(-current|-tesla(-[0-9]+)?)?(-open)?\.ko[^:]*' "$folder/modules.dep")
    if [ -n "$module" ]; then
      echo "${folder##*/} $(modinfo -F version "$folder/$module") $(modinfo -F license "$folder/$module")"
    else
      echo "${folder##*/}"
    fi
  done
}

# modules_in LIST...: print those of the modules that a plan may load which a kernel's lists have.
modules_in() {
  grep -hoE '^[^:]*/(amdgpu|mlx[45]_ib|ib_umad|ib_uverbs|rdma_ucm)\.ko' "$@" | sed 's|.*/||; s|\.ko$||' | tr '\n' ' '
}

# A line for each installed kernel: its release, then the modules that it has.
kernel_modules() {
  for list in /lib/modules/*/modules.dep; do
    [ -s "$list" ] || continue
    folder=${list%/*}
    echo "${folder##*/} $(modules_in "$list" "$folder/modules.builtin")"
  done
}

# From the B200 on, NVSwitches are managed through Mellanox functions. Only their product data tells those
# from network cards.
switch_bridges() {
  grep -lx 0x15b3 "$PCI"/*/vendor | while read -r vendor; do grep -las SW_MNG "${vendor%vendor}vpd"; done
}

programs() {
  for name in update-grub grubby nvidia-ctk nvidia-container-runtime nvidia-vgpu-mgr nv-fabricmanager python3 mokutil \
    kubelet cri-dockerd ofed_info nft keepalived; do
    if has "$name"; then echo "$name"; fi
  done
}

dkms_key() {
  for key in /var/lib/dkms/mok.pub /var/lib/shim-signed/mok/MOK.der; do
    mokutil --test-key "$key" | grep -o 'already enrolled'
  done
}

holders() { device_holders '/dev/(nvidia[0-9]+|kfd|dri/[a-zA-Z0-9]+|vfio/[0-9]+|vfio/devices/vfio[0-9]+)'; }

# Print how many batch jobs are running. A running job is marked by a process that both
#   - has the command line `python -I -S /.../gpuyard/.../shepherd.py`, and
#   - has the job's FIFO `.../control` open, which an idle shepherd has not.
# Jobs outlive an upgrade, so the folder within gpuyard is left open: it differs between releases.
batch_jobs() {
  grep -als -e '-I.-S./.*gpuyard/.*/shepher[d]' /proc/[0-9]*/cmdline | while read -r file; do
    readlink "${file%cmdline}"fd/* | grep -m1 '/control$'
  done | wc -l
}

# Only these options are kept: others, such as k3s's, hold tokens.
daemon_options() {
  previous=
  tr '\0' '\n' < "$1/cmdline" | while read -r word; do
    case $word in --*=*) flag=${word%%=*} value=${word#*=} ;; *) flag=$previous value=$word ;; esac
    case $flag in
      -c | --config | -config) printf 'config=%s\n' "$value" ;;
      -a | --address) printf 'address=%s\n' "$value" ;;
      --container-runtime-endpoint) printf 'endpoint=%s\n' "$value" ;;
      --hostname-override | --node-name) printf 'node=%s\n' "$value" ;;
    esac
    previous=$word
  done
}

daemon() {
  program=$(readlink "$1/exe")
  printf 'name=%s\nprogram=%s\n' "$2" "${program% (deleted)}"
  grep -oE '[^/]+\.service' "$1/cgroup" | sed -n '1s/^/unit=/p'
  sed -n 's/^Max locked memory *\([^ ]*\).*/memlock=\1/p' "$1/limits"
  options=$(daemon_options "$1")
  printf '%s\n' "$options"
  config=$(printf '%s\n' "$options" | sed -n 's/^config=//p' | tail -n 1)
  case $2 in
    kubelet) sed -n 's/^ *"\?containerRuntimeEndpoint"\?: *["'\'']\?\([^"'\'', ]*\).*/endpoint=\1/p' "$config" ;;
    containerd)
      echo "version=$(timeout 20 "${program% (deleted)}" --version)"
      started=$(($(sed -n 's/^btime //p' /proc/stat) + $(cut -d' ' -f22 "$1/stat") / 100))
      if [ "$(stat -Lc %Y "${config:-/etc/containerd/config.toml}")" -gt $((started + 2)) ]; then echo stale=yes; fi
      ;;
  esac
}

daemons() {
  grep -lsxE 'containerd|crio|kubelet|k3s.*|rke2' /proc/[0-9]*/comm | while read -r comm; do
    process=${comm%/comm}
    # Its program is about to be run as root, so it must be root's own and not a container's.
    # shellcheck disable=SC3013
    if grep -qE '^Uid:(.0){4}$' "$process/status" && [ "$process/root" -ef / ] && [ "$process/ns/pid" -ef /proc/self/ns/pid ]; then
      fact "daemons/${process#/proc/}" daemon "$process" "$(cat "$comm")"
    fi
  done
}

cri_plugins() { timeout 20 ctr plugins ls | grep -E '\bcri\b'; }

kernel_log() { dmesg | grep -iE 'NVRM|nvidia|nouveau|amdgpu|i915|vfio|DMAR|AMD-Vi|SR-IOV|Lockdown|Loading of (unsigned )?module' | tail -n 2000; }

# The releases of the Kubernetes programs that gpuyard installs, and of the API server in this host's manifest.
kubernetes_versions() {
  echo "kubeadm $(/usr/local/bin/kubeadm version -o short)"
  echo "kubelet $(/usr/local/bin/kubelet --version)"
  sed -n 's/^ *image: .*kube-apiserver:/kube-apiserver /p' /etc/kubernetes/manifests/kube-apiserver.yaml
}

# A step outlives the gpuyard that began it.
busy() { if [ -w /var/lib/gpuyard/lock ] && ! flock -n /var/lib/gpuyard/lock true; then echo yes; fi; }

commands() {
  fact busy busy
  fact machine uname -m
  fact host-name uname -n
  fact cpu-vendor grep -m1 vendor_id /proc/cpuinfo
  fact programs programs
  fact packages packages
  fact repositories repositories
  fact kernel-packages list_kernel_headers
  fact kernels kernels
  fact kernel-modules kernel_modules
  fact built-in-modules modules_in "/lib/modules/$(uname -r)/modules.builtin"
  fact nvidia-library nvidia_library
  fact unit-files systemctl list-unit-files --no-legend 'gpuyard*' 'nvidia*' kubelet.service containerd.service
  fact active-units systemctl list-units --no-legend --plain --state=active 'gpuyard*' 'nvidia*'
  if [ "$(id -u)" = 0 ]; then fact nvlink5 switch_bridges; fi
  fact fabric-mode grep '^FABRIC_MODE=' /usr/share/nvidia/nvswitch/fabricmanager.cfg
  fact holders holders
  fact batch-jobs batch_jobs
  if dmesg > /dev/null; then fact kernel-log kernel_log; fi
  if has mokutil; then fact dkms-key dkms_key; fi
  if has grubby; then fact grubby grubby --info=DEFAULT; fi
  if has ctr && [ -w /run/containerd/containerd.sock ]; then fact cri-plugins cri_plugins; fi
  if has containerd; then fact containerd-version timeout 20 containerd --version; fi
  daemons
  fact membership membership
  fact images loaded_images
  if [ -e /etc/systemd/system/kubelet.service ]; then fact kubernetes kubernetes_versions; fi
  # nvidia-smi would load the module, which is a change.
  if has nvidia-smi && [ -d /sys/module/nvidia ]; then
    fact nvidia-smi timeout -k 5 120 nvidia-smi -q -x
    fact nvidia-smi-list timeout -k 5 60 nvidia-smi -L
    fact nvidia-smi-topo timeout -k 5 60 nvidia-smi topo -m
    fact mig-instances timeout -k 5 60 nvidia-smi mig -lgi
  fi
}
