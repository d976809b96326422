# shellcheck shell=sh disable=SC2154
export DEBIAN_FRONTEND=noninteractive NEEDRESTART_SUSPEND=1

apt_get() {
  apt-get -q -y -o DPkg::Lock::Timeout=900 -o Dpkg::Options::=--force-confold -o Dpkg::Use-Pty=0 "$@"
}

install_packages() {
  if has apt-get; then
    # One broken source of someone else's must not stop the rest; a package that it costs is named below.
    apt_get update || :
    apt_get -f install --no-remove > /dev/null 2>&1 || dpkg --configure -a || :
    apt_get install --no-install-recommends --allow-downgrades "$@"
  else
    dnf -y install --allowerasing "$@"
  fi
}

remove_packages() { if has apt-get; then apt_get remove "$@"; else dnf -y remove "$@"; fi; }

install_dkms() {
  has apt-get || dnf -y install dkms || dnf -y install epel-release ||
    dnf -y install "https://dl.fedoraproject.org/pub/epel/epel-release-latest-$(rpm -E %rhel).noarch.rpm"
  install_packages dkms "$@"
}

# packages_like PATTERN: the names of those whose `name version` matches.
packages_like() {
  if has dpkg-query; then
    dpkg-query -W -f '${Package} ${Version} ${db:Status-Abbrev}\n' | sed -n 's/ [ih]i $//p'
  else
    rpm -qa --qf '%{NAME} %{VERSION}-%{RELEASE}\n'
  fi | grep -E "$1" | cut -d' ' -f1
}

hold_packages() {
  names=$(packages_like "$1")
  [ -n "$names" ] || return 0
  # shellcheck disable=SC2086
  if has apt-mark; then
    apt-mark hold $names
  else
    dnf -y install 'dnf-command(versionlock)'
    dnf versionlock add $names
  fi
}

release_packages() {
  names=$(packages_like "$1")
  [ -n "$names" ] || return 0
  # shellcheck disable=SC2086
  if has apt-mark; then apt-mark unhold $names; else dnf versionlock delete $names || :; fi
}

select_stream() {
  dnf -y module reset nvidia-driver
  dnf -y module enable "nvidia-driver:$1"
}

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
  library=$(ldconfig -p | sed -n 's/.*libnvidia-ml\.so\.1 .*64.* => //p' | head -n 1)
  [ -n "$library" ] || fail "NVIDIA's libraries are not installed; see /var/lib/gpuyard/last-step.log"
  readlink -f "$library" | sed 's/.*\.so\.//'
}

# install_like_driver NAME...: at the version of NVIDIA's driver.
install_like_driver() {
  version=$(nvidia_version)
  for name; do
    shift
    if has apt-get; then set -- "$@" "$name=$version*"; else set -- "$@" "$name-$version"; fi
  done
  install_packages "$@"
}

record_installer() { printf '%s\n' "$1" > "$STATE/custom-driver"; }

# A .run file leaves its own uninstaller, and packages would overwrite only some of its files.
remove_custom_driver() {
  if has nvidia-uninstall; then nvidia-uninstall --silent; fi
  rm -f "$STATE/custom-driver"
}

# expect_driver SERIES: a package of that name can turn out to lead to another branch.
expect_driver() {
  case $(nvidia_version). in
    "$1".*) ;;
    *) fail "the packages installed $(nvidia_version), not $1; pin a branch that the repository has" ;;
  esac
}

# Packages that were there already build nothing for a kernel that came later.
build_modules() { if has dkms; then dkms autoinstall -k "$1" || :; fi; }
