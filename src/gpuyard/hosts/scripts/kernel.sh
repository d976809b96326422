# shellcheck shell=sh
# Choosing the kernel that GRUB boots.

# grub_entry RELEASE: print the path of the kernel's entry in the menu that update-grub has written.
grub_entry() {
  submenu=$(grep -o "'gnulinux-advanced-[^']*'" /boot/grub/grub.cfg | head -n 1 | tr -d "'")
  id=$(grep -o "'gnulinux-[^']*'" /boot/grub/grub.cfg | grep -F "'gnulinux-$1-advanced-" | head -n 1 | tr -d "'")
  [ -n "$id" ] || fail "GRUB's menu has no entry for the kernel $1; see /boot and update-grub"
  echo "${submenu:+$submenu>}$id"
}

# boot_kernel RELEASE: make it the default, and end any trial of another.
boot_kernel() {
  if has grubby; then
    grubby --set-default "/boot/vmlinuz-$1"
    grub2-editenv - unset next_entry
    return
  fi
  mkdir -p /etc/default/grub.d
  printf '%s\n' '# Written by gpuyard. Without this file, GRUB boots the newest kernel.' GRUB_DEFAULT=saved \
    GRUB_SAVEDEFAULT=false > /etc/default/grub.d/zz-gpuyard-kernel.cfg
  update-grub
  menu_entry=$(grub_entry "$1")
  grub-set-default "$menu_entry"
  sync
}

boot_kernel_once() {
  if has grubby; then
    menu_entry=$(grubby --info "/boot/vmlinuz-$1" | sed -n 's/^index=//p' | head -n 1)
    grub2-reboot "$menu_entry"
  else
    menu_entry=$(grub_entry "$1")
    grub-reboot "$menu_entry"
  fi
}

expect_nvidia_module() {
  grep -qE '/nvidia(-current|-tesla(-[0-9]+)?)?(-open)?\.ko' "/lib/modules/$1/modules.dep" ||
    fail "NVIDIA's driver has no module for the kernel $1; pin a driver that supports it"
}

# A package whose module failed to build would fail each later run of apt. dnf leaves none half installed.
remove_unfinished() {
  has apt-get || return 0
  for name; do
    case $(dpkg-query -W -f '${db:Status-Status}' "$name" 2> /dev/null) in
      half-* | unpacked) dpkg --remove --force-depends "$name" ;;
    esac
  done
}
