#!/bin/bash
# usage: unshare -munC shared_machine.sh FOLDER KEEP...
# Turns these namespaces into a machine with users of its own, whose files are in FOLDER.
# Each KEEP stays readable to those users, wherever it is.
set -euo pipefail
folder=$1
shift
mount --make-rprivate /
ip link set lo up
hostname node001
mount -t tmpfs -o mode=755 none /run
mkdir /run/site
mount --bind "$folder" /run/site
if [ -e "$folder/hierarchies" ]; then
  mount -t tmpfs -o mode=755 none /sys/fs/cgroup
  while read -r hierarchy type options; do
    mkdir "/sys/fs/cgroup/$hierarchy"
    mount -t "$type" -o "$options" cgroup "/sys/fs/cgroup/$hierarchy"
  done < "$folder/hierarchies"
fi

cp -a /etc /run/etc
mount --bind /run/etc /etc
mkdir -p /etc/gpuyard
ln -sf /run/site/config.toml /etc/gpuyard/config.toml
rm -f /etc/hosts
echo '127.0.0.1 localhost node001' > /etc/hosts
sed -i -E '/^[^:]*:[^:]*:200[0-9]:/d' /etc/passwd /etc/group
printf '%s\n' lab:x:2001: vision:x:2002:alice ops:x:2003:carol >> /etc/group
uid=2001
for user in alice bob carol; do
  echo "$user:x:$uid:2001::/home/$user:/bin/bash" >> /etc/passwd
  echo "$user:$((uid * 100000)):65536" | tee -a /etc/subuid >> /etc/subgid
  install -d -m 700 -o "$uid" -g 2001 "/run/site/home/$user" "/run/site/home/$user/jobs"
  uid=$((uid + 1))
done

kept=("$@")
for at in "${!kept[@]}"; do
  mkdir "/run/kept$at"
  mount --bind "${kept[at]}" "/run/kept$at"
done
install -d -m 755 /run/site/lib
install -d -m 1777 /run/site/tmp
mount --bind /run/site/lib /var/lib
mount --bind /run/site/home /home
mount --bind /run/site/tmp /tmp
for at in "${!kept[@]}"; do
  above=
  IFS=/ read -ra parts <<< "$(dirname "${kept[at]}")"
  for part in "${parts[@]:1}"; do
    above=$above/$part
    mkdir -p "$above"
    setpriv --reuid 2001 test -x "$above" || mount -t tmpfs -o mode=755 none "$above"
  done
  mkdir -p "${kept[at]}"
  mount --bind "/run/kept$at" "${kept[at]}"
done
echo ready
# The namespaces last until the test closes this pipe.
read -r || :
