# shellcheck shell=sh
# Looks after this host's part of the control plane.
USAGE='backup | renew [DAYS] | stop | restore FILE | is-ready | forget ADDRESS'
BACKUPS=/var/lib/gpuyard/etcd-backups
KEPT_BACKUPS=28
MANIFESTS=/etc/kubernetes/manifests
STOPPED=/etc/kubernetes/stopped
PKI=/etc/kubernetes/pki/etcd
COMPONENTS='etcd kube-apiserver kube-controller-manager kube-scheduler'
umask 077

# manifest_value PREFIX: print what follows the prefix in etcd's manifest.
manifest_value() { cat "$MANIFESTS/etcd.yaml" "$STOPPED/etcd.yaml" 2> /dev/null | sed -n "s/^ *$1//p" | head -n 1; }
own_address() { manifest_value '- --initial-advertise-peer-urls=https:..' | cut -d: -f1; }

# in_etcd_image FOLDER COMMAND...: run one of etcd's own tools, with the folder as /work.
in_etcd_image() {
  folder=$1
  shift
  node_ctr run --rm --net-host --mount "type=bind,src=$PKI,dst=/pki,options=rbind:ro" \
    --mount "type=bind,src=$folder,dst=/work,options=rbind:rw" "$(manifest_value 'image: ')" "gpuyard-etcd-$$" "$@" < /dev/null
}

etcdctl() {
  mkdir -p "$BACKUPS"
  in_etcd_image "$BACKUPS" etcdctl --endpoints https://127.0.0.1:2379 --cacert /pki/ca.crt \
    --cert /pki/healthcheck-client.crt --key /pki/healthcheck-client.key "$@"
}

backup() {
  name=etcd-$(date -u +%Y%m%dT%H%M%SZ).db
  etcdctl --command-timeout 10m snapshot save "/work/$name" >&2
  printf '%s\n' "$BACKUPS"/etcd-*.db | head -n "-$KEPT_BACKUPS" | xargs -r rm
  echo "$BACKUPS/$name"
}

is_ready() {
  kubectl --kubeconfig /etc/kubernetes/admin.conf --server "https://$(own_address):6443" --request-timeout 5s \
    get --raw /readyz > /dev/null 2>&1
}

# Print the id of a component's container, if it runs.
running() {
  for id in $(node_ctr containers ls -q "labels.\"io.kubernetes.container.name\"==$1"); do
    if node_ctr tasks ls | grep -q "^$id .*RUNNING"; then echo "$id"; fi
  done
}

is_replaced() { now=$(running "$1") && [ -n "$now" ] && [ "$now" != "$2" ]; }
has_stopped() { [ -z "$(running "$1")" ]; }

# renew [DAYS]: renew the certificates if one of them ends within that many days, and restart their users.
renew() {
  # Only the first host has super-admin.conf, and what is missing has no time left.
  left=$(kubeadm certs check-expiration -o 'jsonpath={.certificates[?(@.missing==false)].residualTime}')
  # These are seconds, in the form 3.15e+07.
  least=$(printf %.0f "$(printf '%s\n' "$left" | tr ' ' '\n' | sort -g | head -n 1)")
  if [ "$least" -lt $((${1:-180} * 86400)) ]; then
    : > /var/lib/gpuyard/restart-due
    kubeadm certs renew all
  fi
  [ -e /var/lib/gpuyard/restart-due ] || return 0
  for component in $COMPONENTS; do
    old=$(running "$component")
    [ -z "$old" ] || node_ctr tasks kill "$old"
    wait_for 300 is_replaced "$component" "$old" || fail "$component did not start again; see journalctl -u kubelet"
    wait_for 300 is_ready || fail "the API server is not ready after the restart of $component"
  done
  rm /var/lib/gpuyard/restart-due
}

stop() {
  mkdir -p "$STOPPED"
  # The API server ends slowly once etcd is gone.
  for component in kube-scheduler kube-controller-manager kube-apiserver etcd; do
    if [ -e "$MANIFESTS/$component.yaml" ]; then mv "$MANIFESTS/$component.yaml" "$STOPPED"; fi
    wait_for 300 has_stopped "$component" || fail "$component does not stop; see journalctl -u kubelet"
  done
}

restore() {
  [ -f "${1:-}" ] || fail "name a backup, such as one in $BACKUPS"
  [ -e "$STOPPED/etcd.yaml" ] || fail "first run '${0##*/} stop' on every control-plane host"
  work=/var/lib/etcd/restoring
  rm -rf "$work"
  mkdir -p "$work"
  cp "$1" "$work/backup.db"
  # The higher revision makes every watcher drop what it has cached.
  in_etcd_image "$work" etcdutl snapshot restore /work/backup.db --data-dir /work/data --name "$(manifest_value '- --name=')" \
    --initial-cluster "$(sed -n 's/^members //p' /etc/gpuyard/etcd)" --initial-advertise-peer-urls "https://$(own_address):2380" \
    --bump-revision 1000000000 --mark-compacted || { rm -rf "$work"; fail "$1 can't be restored, and nothing was replaced"; }
  mkdir -p "$BACKUPS"
  if [ -e /var/lib/etcd/member ]; then mv /var/lib/etcd/member "$BACKUPS/replaced-$(date -u +%Y%m%dT%H%M%SZ)"; fi
  mv "$work/data/member" /var/lib/etcd/member
  rm -rf "$work"
  mv "$STOPPED"/*.yaml "$MANIFESTS"
  systemctl restart kubelet.service
}

# forget ADDRESS: take the etcd member at that address, if there is one, out of the cluster.
forget() {
  members=$(etcdctl member list)
  id=$(printf '%s\n' "$members" | grep -F "https://$1:2380" | cut -d, -f1)
  # etcd refuses while its members have been in touch for only a few seconds.
  [ -z "$id" ] || wait_for 60 etcdctl member remove "$id"
}

command=${1:-}
case $command in
  backup | renew | stop | restore | forget) shift; "$command" "$@" ;;
  is-ready) is_ready ;;
  *) fail "usage: ${0##*/} $USAGE" ;;
esac
