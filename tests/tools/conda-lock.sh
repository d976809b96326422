#!/bin/bash
# usage: conda-lock.sh FOLDER LOCK     installs the programs of LOCK, a list of conda-forge's packages, in FOLDER
set -euo pipefail
scratch=$(mktemp -d "$1.XXXXXX")
trap 'rm -rf "$scratch"' EXIT
CONDA_PKGS_DIRS=$scratch micromamba create --yes --root-prefix "$scratch" --prefix "$1" \
  --override-channels --channel conda-forge --no-deps --file "$2"
