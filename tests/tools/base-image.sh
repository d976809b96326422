#!/bin/bash
# usage: base-image.sh FOLDER     writes FOLDER/base.tar, a stand-in for the base of gpuyard's images
# It has the same Debian and the same minor version of Python, and needs no container registry.
set -euo pipefail
source "$(dirname "$0")/debian.sh"
unpack_debian "$1/root" trixie libc-bin -- \
  base-files base-passwd bash ca-certificates coreutils dash findutils grep gzip hostname libstdc++6 python3-venv sed
# No package is configured, and Debian's pip does not start without this file.
cat "$1"/root/usr/share/ca-certificates/mozilla/*.crt > "$1/root/etc/ssl/certs/ca-certificates.crt"
for file in passwd group; do cp "$1/root/usr/share/base-passwd/$file.master" "$1/root/etc/$file"; done
mkdir -p "$1/root/usr/local/bin"
ln -s /usr/bin/python3 "$1/root/usr/local/bin/python3"
rm -r "$1"/root/usr/share/{doc,locale,man}
tar --create --owner=0 --group=0 --file "$1/base.tar" --directory "$1/root" .
rm -rf "$1/root"
