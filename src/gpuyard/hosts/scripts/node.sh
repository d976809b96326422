# shellcheck shell=sh
# Making a host a Kubernetes node with kubeadm, and taking that back.
CRI_SOCKET=unix:///run/containerd/containerd.sock

# install_programs FOLDER UPLOAD...
install_programs() {
  into=$1
  shift
  for upload; do replace "$into/${upload##*/}" 755 "$upload"; done
  rm -f "$@"
}

start_containerd() {
  check_containerd "$(command -v containerd)" "$1"
  enable_unit containerd.service
  restart_unit containerd.service
  ctr=ctr
  wait_for 60 broken_cri "${CRI_SOCKET#unix://}" > /dev/null || fail "containerd does not answer; see journalctl -u containerd"
  cri_works "${CRI_SOCKET#unix://}" || fail "containerd's CRI plugin does not start; see journalctl -u containerd"
}

# load_image NAME UPLOAD. The kubelet deletes unused images unless they are pinned, and no registry has these.
load_image() {
  node_ctr images import "$2" || fail "ctr could not import it; that needs ctr, and containerd at its usual socket"
  node_ctr images label "$1" io.cri-containerd.pinned=pinned gpuyard.io/loaded=yes
  rm "$2"
}

release_image() { node_ctr images label "$1" io.cri-containerd.pinned= gpuyard.io/loaded=; }

# The CRI plugin gives each image further names, which would keep it on the disk.
remove_images() {
  for digest in $(node_ctr images ls 'labels."gpuyard.io/loaded"' | grep -oE 'sha256:[0-9a-f]{64}'); do
    for image in $(node_ctr images ls -q "target.digest==\"$digest\""); do node_ctr images rm "$image"; done
  done
}

enable_forwarding() {
  modprobe -a overlay br_netfilter
  for setting in ipv4/ip_forward bridge/bridge-nf-call-iptables; do echo 1 > "/proc/sys/net/$setting"; done
}

# become ROLE KUBEADM_ARGUMENT...
become() {
  new_role=$1
  shift
  case $(membership) in
    foreign) fail "it has become a node of another cluster since it was planned" ;;
    joining) reset_node ;;
    ?*) return ;;
  esac
  echo "$new_role" > "$JOINING"
  sync -f "$JOINING"
  kubeadm "$@"
  echo "$new_role $(authority)" > "$JOINED"
  sync -f "$JOINED"
  rm "$JOINING"
  sync -f "$JOINED"
}

kubeadm_init() { become control-plane init --config "$1" --skip-token-print; }

# kubeadm_join ROLE BASE64_CONFIG BASE64_DISCOVERY. The config has a token, so it stays off the disk.
kubeadm_join() {
  trap 'rm -rf /run/gpuyard/join' EXIT
  install -d -m 700 /run/gpuyard/join
  printf %s "$2" | base64 -d > /run/gpuyard/join/config.yaml
  printf %s "$3" | base64 -d > /run/gpuyard/join/discovery.yaml
  become "$1" join --config /run/gpuyard/join/config.yaml
}

# upgrade_kubelet NODE VERSION UPLOAD
upgrade_kubelet() {
  kubeadm upgrade node
  install_programs /usr/local/bin "$3"
  restart_unit kubelet.service
  wait_for 300 is_ready_with "$1" "$2" || fail "it is not Ready with the new kubelet; see journalctl -u kubelet"
  [ "$(membership)" != control-plane ] || wait_for 300 runs_control_plane "$1" ||
    fail "its control plane is not ready with the new kubelet; see journalctl -u kubelet"
}

# A new kubelet may give the four static pods other hashes, and then restarts them after the node is Ready.
runs_control_plane() {
  node=$1
  set -- kubectl --kubeconfig /etc/kubernetes/admin.conf --cache-dir /run/gpuyard/kubectl --request-timeout 10s get
  wanted=$("$@" --raw "/api/v1/nodes/$node/proxy/pods") || return 1
  fields='{.metadata.annotations.kubernetes\.io/config\.hash} {.status.conditions[?(@.type=="Ready")].status}'
  hashes=$("$@" pods -n kube-system -l tier=control-plane --field-selector "spec.nodeName=$node" \
    -o "jsonpath={range .items[*]}$fields{\"\n\"}{end}" | sed -n 's/ True$//p')
  [ -n "$hashes" ] && [ "$(printf %s "$wanted" | grep -oF "$hashes" | sort -u | wc -l)" -ge 4 ]
}

is_ready_with() {
  reported=$(kubectl --kubeconfig /etc/kubernetes/kubelet.conf --cache-dir /run/gpuyard/kubectl get node "$1" \
    -o 'jsonpath={.status.conditions[?(@.type=="Ready")].status} {.status.nodeInfo.kubeletVersion}') || return 1
  case $reported in "True v$2" | "True v$2"[-+]*) ;; *) return 1 ;; esac
}

# Wipe what kubeadm made on this host, but only if gpuyard ran it.
reset_node() {
  case $(membership) in
    foreign) fail "it is now a node of a cluster that gpuyard did not make, and is left as it is" ;;
    '') rm -f "$JOINED"; return ;;
    joining) read -r old_role < "$JOINING" ;;
    *) read -r old_role _ < "$JOINED"; echo "$old_role" > "$JOINING" ;;
  esac
  # With no kubeconfig, it does not wait for an API server that may be gone.
  kubeadm reset --force --cri-socket "$CRI_SOCKET" --kubeconfig /nonexistent --skip-phases remove-etcd-member
  if [ "$old_role" = control-plane ]; then rm -rf /var/lib/etcd/member; fi
  rm -rf /etc/kubernetes/tmp /etc/kubernetes/stopped
  remove_service_rules
  rm -f "$JOINED" "$JOINING"
}

# kubeadm leaves kube-proxy's rules, which would send a later cluster's traffic to pods that are gone.
remove_service_rules() {
  for family in ip ip6; do nft delete table "$family" kube-proxy 2> /dev/null || :; done
  if has iptables-save && iptables-save | grep -q KUBE-; then iptables-save | grep -v KUBE- | iptables-restore; fi
}

remove_pod_network() { if [ -e /etc/gpuyard/pod-network ]; then /usr/local/sbin/gpuyard-pod-network remove; fi; }
remove_etcd_backups() { rm -rf /var/lib/gpuyard/etcd-backups; }

reload_or_restart_unit() {
  if [ "$(systemctl show --value -p CanReload "$1")" = yes ] && systemctl is-active --quiet "$1"; then
    systemctl reload "$1"
  else
    restart_unit "$1"
  fi
}

# share_keys BASE64_CONFIG: store the control plane's keys in the cluster, encrypted, for a host that joins it.
share_keys() {
  config=$(mktemp -p /run)
  trap 'rm -f "$config"' EXIT
  printf %s "$1" | base64 -d > "$config"
  kubeadm init phase upload-certs --upload-certs --skip-certificate-key-print --config "$config"
}
