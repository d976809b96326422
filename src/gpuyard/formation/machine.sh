# shellcheck shell=sh
# Reads what decides whether a host can be a node, and changes nothing. machine.py interprets it.

line() { name=$1; shift; printf '%s %s\n' "$name" "$("$@" 2> /dev/null | tr '\n' "$separator")"; }
separator=';'

existing() { for path; do if [ -e "$path" ]; then echo "$path"; fi; done; }
active() { for unit; do if systemctl is-active --quiet "$unit"; then echo "$unit"; fi; done; }

# The file that kubeadm gives the kubelet, and so the cluster's DNS.
name_servers() {
  if [ -n "$(active systemd-resolved)" ]; then file=/run/systemd/resolve/resolv.conf; else file=/etc/resolv.conf; fi
  sed -n 's/^nameserver[[:space:]]*\([^[:space:]]*\).*/\1/p' "$file"
}

firewalls() {
  active firewalld
  if has ufw && ufw status | grep -q 'Status: active'; then echo ufw; fi
}

free_space() {
  for folder in /var/lib/containerd /var/lib/kubelet; do
    [ -d "$folder" ] || folder=/var/lib
    echo "$folder $(stat -f -c '%S %a %b' "$folder")"
  done
}

# answers_arp ADDRESS. Any packet makes the kernel ask who has the address, whatever the firewall there does.
answers_arp() {
  ip neighbour flush to "$1"
  # shellcheck disable=SC2016
  timeout 1 bash -c ': < "/dev/tcp/$0/6443"' "$1"
  ip neighbour show to "$1" | grep -o 'lladdr [^ ]*'
}

machine() {
  line clock date +%s
  line machine-id cat /etc/machine-id
  line cpus nproc
  line memory sed -n 's/^MemTotal: *\([0-9]*\).*/\1/p' /proc/meminfo
  line swap sed '1d; s/[[:space:]].*//' /proc/swaps
  line cgroups stat -f -c %T /sys/fs/cgroup
  line space free_space
  line listeners ss -Hltnp
  line name-servers name_servers
  line firewalls firewalls
  line leftovers existing /var/lib/etcd/member /etc/kubernetes/manifests/* /etc/kubernetes/pki/ca.crt /usr/bin/kubelet \
    /var/lib/rancher/*/agent /var/lib/k0s /var/snap/microk8s/current
  separator=' '
  line addresses ip -j -4 address
  line routes ip -j -4 route
}
