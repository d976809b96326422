#!/bin/bash
# usage: build-root.sh ROOT [PACKAGE...]     a small Debian 12 with systemd, sshd and sudo, and no Python
set -euo pipefail
root=$1
shift
rm -rf "$root" "$root.complete"
apt-get -qq -o DPkg::Lock::Timeout=600 update
# shellcheck disable=SC2016
mirror=$(apt-get indextargets --format '$(REPO_URI)' 'Release: bookworm' | sed -n 1p)
packages=(systemd-sysv dbus openssh-server sudo kmod curl ca-certificates "$@")
mmdebstrap --quiet --variant=apt --mode=root --dpkgopt=force-unsafe-io --include="${packages[*]}" \
  bookworm "$root" "deb $mirror bookworm main"
chroot "$root" useradd --create-home --password '*' admin
echo 'admin ALL=(ALL) NOPASSWD: ALL' > "$root/etc/sudoers.d/admin"
touch "$root.complete"
