#!/bin/bash
# usage: cluster-host.sh FOLDER
# FOLDER/root is a small Debian 13 with systemd, sshd and sudo, and no container runtime.
# FOLDER/debs has the packages that `up` may add to it, and FOLDER/programs those that the test images need.
set -euo pipefail
source "$(dirname "$0")/debian.sh"
export folder=$1
root=$folder/root
mkdir -p "$folder"/{debs/partial,programs}
packages=(systemd-sysv dbus openssh-server sudo kmod iproute2 procps python3)
# shellcheck disable=SC2016
download='export APT_CONFIG=$MMDEBSTRAP_APT_CONFIG; cd "$folder/programs" && apt-get download etcd-client nftables &&
  apt-get install --yes --download-only -o Dir::Cache::archives="$folder/debs" iptables keepalived nftables'
# In a mount namespace, so that an interrupted build leaves nothing of this machine mounted in the root.
unshare --mount mmdebstrap --variant=apt --mode=root --dpkgopt=force-unsafe-io --include="${packages[*]}" \
  --dpkgopt='path-exclude=/usr/share/doc/*' --dpkgopt='path-exclude=/usr/share/locale/*' --customize-hook="$download" \
  trixie "$root" "deb [signed-by=/usr/share/keyrings/debian-archive-keyring.gpg] $(debian_mirror) trixie main"
chroot "$root" useradd --create-home --shell /bin/bash --password '*' admin
echo 'admin ALL=(ALL) NOPASSWD: ALL' > "$root/etc/sudoers.d/admin"
echo 'deb http://deb.debian.org/debian trixie main' > "$root/etc/apt/sources.list"
for unit in apt-daily.timer apt-daily-upgrade.timer console-getty.service; do
  ln -s /dev/null "$root/etc/systemd/system/$unit"
done
for package in "$folder"/programs/*.deb "$folder"/debs/lib{nft,jansson}*.deb; do
  dpkg-deb --extract "$package" "$folder/programs"
done
