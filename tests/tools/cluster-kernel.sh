#!/bin/bash
# usage: cluster-kernel.sh FOLDER     unpacks Debian 13's kernel for virtual machines, with its config and modules
set -euo pipefail
source "$(dirname "$0")/debian.sh"
unpack_debian "$1/all" trixie -- linux-image-cloud-amd64
mv "$1"/all/boot/vmlinuz-* "$1/vmlinuz"
mkdir "$1/boot"
mv "$1"/all/boot/config-* "$1/boot"
mv "$1/all/usr/lib/modules" "$1/modules"
rm -r "$1/all"
