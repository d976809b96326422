# shellcheck shell=sh disable=SC2154
# Installing from the package sets of bundles, with apt.
BUNDLED=/var/lib/gpuyard/packages

has_bundled_packages() { [ -d "$BUNDLED" ]; }

# only_sources FOLDER: print the settings with which apt reads nothing but FOLDER/sources.list.
only_sources() {
  mkdir -p "$1/lists/partial" "$1/none"
  printf '%s "%s";\n' Dir::Etc::sourcelist "$1/sources.list" Dir::Etc::sourceparts "$1/none" \
    Dir::State::lists "$1/lists" Dir::Cache::pkgcache '' Dir::Cache::srcpkgcache '' APT::Sandbox::User root
}

# For the rest of this script, install only from the bundles that this host was given.
use_bundled_packages() {
  for archive in "$BUNDLED"/*.tar; do
    [ -e "$archive" ] || continue
    rm -rf "$BUNDLED/.partial" "${archive%.tar}"
    mkdir "$BUNDLED/.partial"
    tar -xmf "$archive" -C "$BUNDLED/.partial"
    sync -f "$BUNDLED/.partial"
    mv "$BUNDLED/.partial" "${archive%.tar}"
    rm "$archive"
  done
  # Their signatures were checked when the bundle was made, and the bundle's checksums before it was sent.
  for index in "$BUNDLED"/*/Packages; do echo "deb [trusted=yes] file:${index%/*} ./"; done > "$BUNDLED/sources.list"
  only_sources "$BUNDLED" > "$BUNDLED/apt.conf"
  export APT_CONFIG="$BUNDLED/apt.conf"
}

# bundled_installer SET SHA256 SUFFIX: in place of fetch_installer.
bundled_installer() {
  scratch_folder
  installer=$scratch/installer$3
  ln "$BUNDLED/$1/installer-$2" "$installer"
}

# dry_run_bundle BASE64: let the dry run see only the packages of this index.
dry_run_bundle() {
  dry_run_file /bundle/Packages "$1"
  echo "deb [trusted=yes] file:$trial/bundle ./" > "$trial/bundle/sources.list"
  only_sources "$trial/bundle" > "$trial/bundle/apt.conf"
  export APT_CONFIG="$trial/bundle/apt.conf"
}
