# shellcheck shell=sh
# Connects this host's pods to those of the other hosts in /etc/gpuyard/pod-network.
# Usage: gpuyard-pod-network once | keep | remove
HOSTS=/etc/gpuyard/pod-network
CNI_CONFIG=/etc/cni/net.d/00-gpuyard.conflist
BRIDGE=gpuyard0
TUNNEL=gpuyard-vxlan
# Marks these routes. No routing daemon uses the number.
PROTOCOL=173

hosts() { sed -n 's/^host //p' "$HOSTS"; }

# Print this host's address, its pods' range and its network device.
find_self() {
  addresses=$(ip -o -4 address)
  hosts | while read -r address range; do
    case $addresses in *" inet $address/"*)
      printf '%s\n' "$addresses" | grep -F " inet $address/" | { read -r _ link _; echo "$address $range $link"; } ;;
    esac
  done
}

# Set `mac` to a tunnel end's Ethernet address. It follows from the range, so hosts need not tell each other.
set_mac() {
  IFS=./ read -r a b c _ << END
$1
END
  mac=$(printf '02:47:%02x:%02x:%02x:00' "$a" "$b" "$c")
}

write_cni_config() {
  text='{"cniVersion": "1.0.0", "name": "gpuyard", "plugins": [
  {"type": "bridge", "bridge": "'$BRIDGE'", "isDefaultGateway": true, "hairpinMode": true, "mtu": '$mtu',
   "ipam": {"type": "host-local", "subnet": "'$own_range'", "dataDir": "/run/gpuyard/pod-addresses"}},
  {"type": "portmap", "capabilities": {"portMappings": true}}]}'
  [ "$text" != "$(cat "$CNI_CONFIG" 2> /dev/null)" ] || return 0
  mkdir -p "${CNI_CONFIG%/*}"
  printf '%s\n' "$text" > "$CNI_CONFIG.new"
  mv "$CNI_CONFIG.new" "$CNI_CONFIG"
}

set_up_tunnel() {
  set_mac "$own_range"
  ip link show "$TUNNEL" > /dev/null 2>&1 ||
    ip link add "$TUNNEL" address "$mac" type vxlan id 173 local "$own_address" dstport 8472 nolearning
  ip link set "$TUNNEL" mtu "$mtu" up
  ip address replace "${own_range%/*}/32" dev "$TUNNEL"
  peers | while read -r address range; do
    set_mac "$range"
    ip neighbour replace "${range%/*}" lladdr "$mac" dev "$TUNNEL" nud permanent
    bridge fdb replace "$mac" dev "$TUNNEL" dst "$address" self permanent
  done
}

peers() { hosts | grep -vxF "$own_address $own_range" || :; }

set_routes() {
  wanted=$(hosts)
  {
    # A host with no default route must still be able to send to a service.
    echo "route replace $services dev $device src $own_address proto $PROTOCOL"
    peers | while read -r address range; do
      if [ "$mode" = vxlan ]; then way="${range%/*} dev $TUNNEL onlink"; else way="$address dev $device"; fi
      echo "route replace $range via $way proto $PROTOCOL"
    done
    ip -4 route show proto "$PROTOCOL" | while read -r range _; do
      case "$wanted $services" in *" $range"*) ;; *) echo "route delete $range proto $PROTOCOL" ;; esac
    done
  } | ip -force -batch -
}

# Traffic between pods keeps its addresses, which MPI checks.
masquerade() {
  nft -f - << END
table ip gpuyard
delete table ip gpuyard
table ip gpuyard {
  chain postrouting {
    type nat hook postrouting priority 110;
    ip saddr $pods ip daddr != $pods ip daddr != 224.0.0.0/4 masquerade
  }
}
END
}

# Docker and ufw drop forwarded packets by default.
allow_forwarding() {
  has iptables && iptables -w -S FORWARD 2> /dev/null | grep -q '^-P FORWARD DROP' || return 0
  for side in -s -d; do
    iptables -w -C FORWARD "$side" "$pods" -j ACCEPT 2> /dev/null || iptables -w -A FORWARD "$side" "$pods" -j ACCEPT
  done
}

once() {
  read -r own_address own_range device << END
$(find_self)
END
  [ -n "$device" ] || fail "this host has none of the addresses in $HOSTS"
  if [ "$mode" = vxlan ]; then set_up_tunnel; else ip link delete "$TUNNEL" 2> /dev/null || :; fi
  set_routes
  masquerade
  allow_forwarding
  write_cni_config
}

# A network manager or a firewall that restarts takes routes and rules with it. Only then is there work to do.
keep() {
  state() { ip -4 route show proto "$PROTOCOL"; nft list table ip gpuyard 2>&1 || :; }
  while :; do
    once
    expected=$(state)
    while sleep 5 && [ "$(state)" = "$expected" ]; do allow_forwarding; done
  done
}

remove() {
  set +e
  exec 2> /dev/null
  ip route flush proto "$PROTOCOL"
  for each in "$BRIDGE" "$TUNNEL"; do ip link delete "$each"; done
  nft delete table ip gpuyard
  for side in -s -d; do iptables -w -D FORWARD "$side" "$pods" -j ACCEPT; done
  rm -rf "$CNI_CONFIG" /run/gpuyard/pod-addresses
}

read -r _ mode pods services mtu << END
$(grep '^network ' "$HOSTS")
END
case ${1:-} in
  once | keep | remove) "$1" ;;
  *) fail "usage: ${0##*/} once | keep | remove" ;;
esac
