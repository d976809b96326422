#!/bin/bash
# usage: promtool.sh FOLDER     unpacks promtool into FOLDER/usr/bin. conda-forge's Prometheus lacks it.
set -euo pipefail
source "$(dirname "$0")/debian.sh"
unpack_debian "$1" bookworm prometheus
find "$1" -type f ! -name promtool -delete
