#!/bin/bash
# A test host's first process. It does what the firmware and the kernel would have done, and starts systemd.
set -euo pipefail

# A /sys with the made-up cards in place of the machine's, and with cgroups that the kubelet can write.
umount --recursive /sys
mount -t tmpfs -o mode=755 none /sys
mkdir -p /run/sysfs /sys/{bus/pci,fs/cgroup,module}
mount -t sysfs -o ro none /run/sysfs
for part in /run/sysfs/{block,class,dev,kernel,devices/*} /run/hardware/{bus/pci,devices/*}; do
  mkdir -p "/sys/${part#/run/*/}"
  mount --bind "$part" "/sys/${part#/run/*/}"
done
umount /run/sysfs /run/hardware
mount -t tmpfs -o mode=755 none /sys/fs/cgroup
while read -r hierarchy type options; do
  mkdir "/sys/fs/cgroup/$hierarchy"
  mount -t "$type" -o "$options" cgroup "/sys/fs/cgroup/$hierarchy"
done < /run/hierarchies

# The kubelet would write these for the whole machine. It gets private files that hold the values it wants.
for setting in vm/overcommit_memory=1 vm/panic_on_oom=0 kernel/panic=10 kernel/panic_on_oops=1 \
  kernel/keys/root_maxkeys=1000000 kernel/keys/root_maxbytes=25000000; do
  copy=$(mktemp /run/sysctl.XXXXXX)
  echo "${setting#*=}" > "$copy"
  mount --bind "$copy" "/proc/sys/${setting%=*}"
done
# The machine's kernel log is not this host's.
mknod /dev/kmsg c 1 3
mount --make-rshared /
# For a driver that was put there as plain files.
ldconfig
/usr/local/sbin/modprobe --at-boot
exec /sbin/init
