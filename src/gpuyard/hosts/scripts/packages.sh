# shellcheck shell=sh disable=SC2154
# Holding packages, and installing drivers, with either package manager.

# for_packages FUNCTION PATTERN: call the function with the installed packages whose `name version` matches.
for_packages() {
  names=$(list_packages | grep -E "$2" | cut -d' ' -f1)
  # shellcheck disable=SC2086
  [ -z "$names" ] || "$1" $names
}

hold_packages() { for_packages hold "$1"; }
release_packages() { for_packages unhold "$1"; }

# download URL FILE. The URL goes to curl on stdin, so that no other user sees its password.
download() {
  has curl || install_packages curl ca-certificates
  printf 'url = "%s"\n' "$1" | curl --config - --globoff --fail --silent --show-error --location --netrc-optional \
    --retry 3 --connect-timeout 30 --speed-limit 1 --speed-time 120 --output "$2" ||
    fail "could not download ${2##*/}; check its URL, and that the host can reach it"
}

scratch_folder() {
  scratch=$STATE/download
  rm -rf "$scratch"
  mkdir "$scratch"
  trap 'rm -rf "$scratch"' EXIT
}

# fetch_key URL PATH
fetch_key() {
  scratch_folder
  download "$1" "$scratch/signing-key"
  case $1 in
    *.deb) dpkg-deb --fsys-tarfile "$scratch/signing-key" | tar -xO --wildcards '*keyring.gpg' > "$scratch/key" ;;
    *) mv "$scratch/signing-key" "$scratch/key" ;;
  esac
  replace "$2" 644 "$scratch/key"
}

# fetch_installer URL SHA256 SUFFIX
fetch_installer() {
  scratch_folder
  installer=$scratch/installer$3
  download "$1" "$installer"
  found=$(checksum "$installer")
  [ "$found" = "$2" ] || fail "the download's SHA-256 is $found, not $2; it was not run"
}

# run_installer OPTION...: the options are for a .run file.
run_installer() {
  case $installer in
    *.run)
      # It gives up while the old module is loaded.
      unload_nvidia
      sh "$installer" --silent --dkms --no-nouveau-check --no-cc-version-check "$@"
      ;;
    *) install_packages "$installer" ;;
  esac
}

nvidia_version() {
  library=$(nvidia_library) || fail "NVIDIA's libraries are not installed; see /var/lib/gpuyard/last-step.log"
  echo "${library##*.so.}"
}

# install_like_driver NAME...: install the packages at the version of NVIDIA's driver.
install_like_driver() {
  version=$(nvidia_version)
  for name; do
    shift
    set -- "$@" "$(at_version "$name" "$version")"
  done
  install_packages "$@"
}

record_installer() { printf '%s\n' "$1" > "$STATE/custom-driver"; }

# A .run file leaves its own uninstaller, and packages would overwrite only some of its files.
remove_custom_driver() {
  if has nvidia-uninstall; then nvidia-uninstall --silent; fi
  rm -f "$STATE/custom-driver"
}

# expect_driver VERSION: check the installed driver, since a package named for one branch can install another.
expect_driver() {
  case $(nvidia_version). in
    "$1".*) ;;
    *) fail "the packages installed $(nvidia_version), not $1; pin a branch that the repository has" ;;
  esac
}

# A driver package that is already installed does not build its module for a kernel that was installed later.
build_modules() { if has dkms; then dkms autoinstall -k "$1" || :; fi; }

# A dry run works on copies of the package sources and lists, in a folder that only root can read.
begin_dry_run() {
  umask 077
  trial=$(mktemp -d /var/tmp/gpuyard-XXXXXX)
  trap 'rm -rf "$trial"' EXIT
  trap 'exit 1' HUP INT TERM PIPE
  mkdir "$trial/etc"
  for folder in /etc/apt /etc/yum.repos.d; do
    # Links are followed, so that nothing is written through one.
    if [ -d "$folder" ]; then cp -RLp "$folder" "$trial/etc" 2> /dev/null || :; fi
  done
}

# dry_run_file PATH BASE64
dry_run_file() {
  mkdir -p "$trial${1%/*}"
  printf %s "$2" | base64 -d > "$trial$1"
}

dry_run_install() {
  if try_install "$trial" "$@" > "$trial/log" 2>&1 < /dev/null; then
    sed -n 's/^note: //p' "$trial/log"
  else
    fail "$(last_lines "$trial/log")"
  fi
}

# record_packages PATTERN: keep their versions in the step's entry. A step that is resumed keeps the first list.
record_packages() {
  [ ! -e "$entry/packages" ] || return 0
  list_packages | grep -E "$1" > "$entry/.packages"
  sync "$entry/.packages"
  mv "$entry/.packages" "$entry/packages"
}

# restore_packages PATTERN KERNEL: go back to the packages that record_packages found, and to their holds.
restore_packages() {
  [ -e "$entry/packages" ] || return 0
  added=$(list_packages | grep -E "$1" | while read -r name _; do
    cut -d' ' -f1 "$entry/packages" | grep -qxF "$name" || echo "$name"
  done)
  release_packages "$1"
  # shellcheck disable=SC2086
  if ! replace_packages "$entry/packages" $added; then
    hold_packages "$1"
    fail "the earlier packages could not be installed; the repositories may no longer have them"
  fi
  held=$(sed -n 's/ .* held$//p' "$entry/packages")
  # shellcheck disable=SC2086
  [ -z "$held" ] || hold $held
  build_modules "$2"
}
