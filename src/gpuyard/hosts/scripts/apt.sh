# shellcheck shell=sh
# The package functions for apt. dnf.sh defines the same ones.
export DEBIAN_FRONTEND=noninteractive NEEDRESTART_SUSPEND=1

apt_get() { apt-get -q -y -o DPkg::Lock::Timeout=900 -o Dpkg::Options::=--force-confold -o Dpkg::Use-Pty=0 "$@"; }

# Print `NAME VERSION` for each installed package, followed by `held` if it is held.
list_packages() { dpkg-query -W -f '${Package} ${Version} ${db:Status-Abbrev}\n' | sed -n 's/ ii $//p; s/ hi $/ held/p'; }

# This reads the package lists as they are, because fetching new ones would change the host.
list_kernel_headers() {
  apt-cache -o Dir::Cache::pkgcache= -o Dir::Cache::srcpkgcache= search --names-only '^linux-headers-[0-9]' | cut -d' ' -f1
}

install_packages() {
  # Someone else's broken source must not stop the step. If a package is missing for it, apt says so below.
  apt_get update || :
  apt_get -f install --no-remove > /dev/null 2>&1 || dpkg --configure -a || :
  apt_get install --no-install-recommends --allow-downgrades "$@"
}

install_dkms() { install_packages dkms "$@"; }
remove_packages() { apt_get remove "$@"; }

# replace_packages LIST NAME...: install the versions in a file from list_packages, and remove the named ones.
replace_packages() {
  list=$1
  shift
  for name; do shift; set -- "$@" "$name-"; done
  while read -r name version _; do set -- "$@" "$name=$version"; done < "$list"
  install_packages "$@" && return
  # A host with no network has the earlier versions only from an earlier bundle.
  has_bundled_packages && (use_bundled_packages && install_packages "$@")
}

hold() { apt-mark hold "$@"; }
unhold() { apt-mark unhold "$@"; }
at_version() { echo "$1=$2*"; }

# try_install FOLDER WORD...: simulate an installation with the sources in FOLDER/etc. Lines for the user start
# with `note:`.
try_install() {
  folder=$1
  shift
  mkdir -p "$folder/cache/archives/partial"
  cp -Rp /var/lib/apt/lists "$folder/lists"
  # The keys of new sources are not there yet, and nothing from them is installed or kept.
  for list in "$folder"/etc/apt/sources.list.d/gpuyard-*.list; do
    key=$(sed -n 's/.*\[signed-by=\([^]]*\)].*/\1/p' "$list" 2> /dev/null) || continue
    [ -e "$key" ] || sed -i 's/\[signed-by=[^]]*]/[trusted=yes]/' "$list"
  done
  {
    printf '#clear APT::Update::%s;\n' Pre-Invoke Post-Invoke Post-Invoke-Success Post-Invoke-Stats
    printf '%s "%s";\n' Dir::Etc "$folder/etc/apt" Dir::State::lists "$folder/lists" Dir::Cache "$folder/cache" \
      Dir::Log "$folder" APT::Sandbox::User root
  } > "$folder/apt.conf"
  apt_get -c "$folder/apt.conf" update 2>&1 | grep -E '^(E:|W: Failed)' || :
  # A half-done installation fails any simulation, and the real one mends it first.
  if ! apt_get -c "$folder/apt.conf" -s check > /dev/null 2>&1 || [ -n "$(ls /var/lib/dpkg/updates)" ]; then
    echo "note: no dry run is possible, since apt-get check fails or dpkg has unfinished work"
    return
  fi
  apt_get -c "$folder/apt.conf" -s install --no-install-recommends --allow-downgrades --ignore-hold \
    --allow-change-held-packages "$@" > "$folder/out" || { sed -n '/unmet dependencies/,$p' "$folder/out"; return 1; }
  removed=$(sed -n 's/^Remv \([^ ]*\).*/ \1/p' "$folder/out" | tr -d '\n')
  [ -z "$removed" ] || echo "note: the installation removes$removed"
}
