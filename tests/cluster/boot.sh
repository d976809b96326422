#!/bin/bash
# usage: boot.sh ROOT FOLDER NAME ADDRESS [NSPAWN_OPTION...]
# Boots a host on an overlay of ROOT, and again at each reboot. It starts in the room's network, whose bridge is
# `room`. FOLDER/cgroups lists the host's cgroups, and FOLDER/hierarchies says how each is mounted.
set -euo pipefail
root=$1 folder=$2 name=$3 address=$4
if [ $$ != 1 ]; then
  while read -r cgroup; do echo $$ > "$cgroup/cgroup.procs"; done < "$folder/cgroups"
  exec unshare --mount --pid --cgroup --fork --kill-child --mount-proc bash "$0" "$@"
fi
shift 4
mount -t tmpfs none /run
mount -t tmpfs none /sys/fs/cgroup
while read -r hierarchy type options; do
  mkdir "/sys/fs/cgroup/$hierarchy"
  mount -t "$type" -o "$options" cgroup "/sys/fs/cgroup/$hierarchy"
done < "$folder/hierarchies"
mkdir -p "$folder"/{work,merged,containerd,kubelet}
mount -t overlay none -o "lowerdir=$root,upperdir=$folder/upper,workdir=$folder/work" "$folder/merged"

# 133 is how a container asks for a reboot.
status=133
while [ $status = 133 ]; do
  # A new network at each boot, so that routes and rules are lost as on a real machine.
  ip link delete "$name" 2> /dev/null || :
  ip netns add host
  ip link add "$name" type veth peer name eth0 address "02:00:00:00:00:${address##*.}" netns host
  ip link set "$name" master room up
  ip -netns host -batch - << EOF
address add $address/24 dev eth0
link set eth0 up
route add default via ${address%.*}.1
EOF
  status=0
  # Overlays can't be stacked on the root's, so containerd and the kubelet get plain folders.
  SYSTEMD_NSPAWN_UNIFIED_HIERARCHY=0 SYSTEMD_NSPAWN_API_VFS_WRITABLE=network \
    systemd-nspawn --quiet --register=no --keep-unit --console=pipe --directory "$folder/merged" --machine "$name" \
    --resolv-conf=off --link-journal=no --network-namespace-path=/run/netns/host \
    --capability=all --drop-capability=CAP_SYS_MODULE,CAP_SYS_TIME --system-call-filter='@keyring bpf' \
    --bind "$folder/containerd:/var/lib/containerd" --bind "$folder/kubelet:/var/lib/kubelet" \
    --bind "$folder/sys:/run/hardware" --bind-ro "$folder/hierarchies:/run/hierarchies" \
    --bind-ro "$(dirname "$0")/init.sh:/run/init.sh" "$@" /bin/bash /run/init.sh < /dev/null || status=$?
  ip netns delete host
done
exit $status
