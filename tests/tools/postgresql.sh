#!/bin/bash
# usage: postgresql.sh FOLDER     unpacks Debian's PostgreSQL, with its programs in FOLDER/bin
set -euo pipefail
source "$(dirname "$0")/debian.sh"

unpack_debian "$1/bookworm" bookworm postgresql-15 postgresql-client-15 libpq5 libicu72 libxml2 libldap-2.5-0 libsasl2-2
ln -s bookworm/usr/lib/postgresql/15/bin "$1/bin"
ln -s bookworm/usr/lib/x86_64-linux-gnu "$1/lib"
