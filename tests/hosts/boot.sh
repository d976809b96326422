#!/bin/bash
# usage: boot.sh ROOT FOLDER NAME CGROUP [NSPAWN_OPTION...]
# Boots systemd on an overlay of ROOT, with FOLDER/sys in place of the machine's devices, until it is killed.
set -euo pipefail
root=$1 folder=$2 name=$3 cgroup=$4
if [ $$ != 1 ]; then
  echo $$ > "$cgroup/cgroup.procs"
  exec unshare --mount --pid --cgroup --fork --kill-child --mount-proc "$0" "$@"
fi
shift 4
mount -t cgroup2 none /sys/fs/cgroup
mount -t tmpfs none /run
mkdir -p "$folder"/{work,merged}
mount -t overlay none -o "lowerdir=$root,upperdir=$folder/upper,workdir=$folder/work" "$folder/merged"
for part in bus class devices firmware kernel module; do
  mkdir -p "$folder/sys/$part"
  set -- "$@" --bind "$folder/sys/$part:/sys/$part"
done
# 133 is how a container asks for a reboot.
while [ ! -e "$folder/stay-down" ]; do
  status=0
  systemd-nspawn --quiet --register=no --keep-unit --console=pipe --boot --directory "$folder/merged" \
    --machine "$name" --resolv-conf=off --link-journal=no --tmpfs /var/lib/containerd "$@" < /dev/null || status=$?
  [ $status = 133 ] || exit $status
done
