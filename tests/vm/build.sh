#!/bin/bash
# usage: build.sh FOLDER     builds the guest's disk, and a root folder for the chroot test
set -euo pipefail
here=$(dirname "$(readlink -f "$0")")
folder=$1
mkdir -p "$folder"
cd "$folder"
bash "$here/../hosts/build-root.sh" "$PWD/chroot" linux-image-cloud-amd64
bash "$here/../hosts/build-root.sh" "$PWD/guest" linux-image-amd64 linux-headers-amd64 dkms gcc make udev grub-pc-bin grub2-common \
  iproute2 ibverbs-providers rdmacm-utils

put() { mkdir -p "guest/${1%/*}"; cat > "guest/$1"; }
kernel=$(ls guest/lib/modules)
put root/cards/cards.c < "$here/cards.c"
put root/cards/Kbuild <<< 'obj-m := cards.o'
chroot guest make -s -C "/lib/modules/$kernel/build" M=/root/cards modules
put "lib/modules/$kernel/extra/cards.ko" < guest/root/cards/cards.ko
chroot guest depmod "$kernel"
put etc/modules-load.d/cards.conf <<< cards
put etc/modprobe.d/lab.conf <<< $'blacklist nvme\nblacklist kvm_amd\nblacklist iTCO_wdt\ninstall cfg80211 /bin/false'
# It would crash on the disguised devices.
put etc/modprobe.d/no-nouveau.conf <<< 'install nouveau /bin/false'
put etc/initramfs-tools/conf.d/small <<< MODULES=list
put etc/initramfs-tools/modules <<< $'virtio_pci\nvirtio_blk\next4\ncrc32c_generic'
chroot guest update-initramfs -u
put etc/fstab <<< '/dev/vda1 / ext4 defaults 0 0'
put etc/hostname <<< guest
put etc/hosts <<< '127.0.0.1 localhost guest'
put etc/resolv.conf < /dev/null
put etc/apt/sources.list < /dev/null
rm -f guest/var/lib/apt/lists/*_*
put etc/systemd/network/lab.network <<< $'[Match]\nDriver=virtio_net\n[Network]\nAddress=10.0.2.15/24'
# Debian's kernel turns the IOMMU on by itself, which would prove nothing.
mkdir -p guest/etc/default/grub.d
put etc/default/grub << 'END'
GRUB_TIMEOUT=0
GRUB_TERMINAL=console
GRUB_CMDLINE_LINUX="console=ttyS0 keep=me mitigations=off cryptomgr.notests"
GRUB_DISABLE_LINUX_UUID=true
GRUB_CMDLINE_LINUX_DEFAULT="quiet intel_iommu=off amd_iommu=off"
END
# Each test hands in its own SSH keys through QEMU's firmware interface.
put etc/systemd/system/ssh.service.d/site.conf << 'END'
[Service]
ExecStartPre=
ExecStartPre=/bin/sh -c 'modprobe qemu_fw_cfg && tar -xC / < /sys/firmware/qemu_fw_cfg/by_name/opt/site/raw'
END
put root/first-boot << 'END'
#!/bin/sh
export PATH=/usr/sbin:/usr/bin
grub-install /dev/vda && update-grub && echo GRUB is installed
sync
echo u > /proc/sysrq-trigger
echo o > /proc/sysrq-trigger
sleep 600
END
chmod +x guest/root/first-boot
chroot guest systemctl -q enable systemd-networkd
chroot guest systemctl -q mask systemd-networkd-wait-online apt-daily.timer apt-daily-upgrade.timer dpkg-db-backup.timer

rm -f disk.img
truncate -s 3G disk.img
sfdisk -q disk.img <<< 'start=2048,type=83,bootable'
mke2fs -q -t ext4 -E offset=1048576 -d guest disk.img 3071M
timeout 900 qemu-system-x86_64 -machine q35 -accel tcg -m 1024 -nodefaults -display none -no-reboot -serial file:first-boot.log \
  -drive file=disk.img,format=raw,if=virtio -kernel "guest/boot/vmlinuz-$kernel" -initrd "guest/boot/initrd.img-$kernel" \
  -append 'root=/dev/vda1 rw console=ttyS0 panic=-1 cryptomgr.notests init=/root/first-boot'
grep -q 'GRUB is installed' first-boot.log
rm -rf guest
