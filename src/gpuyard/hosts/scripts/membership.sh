# shellcheck shell=sh
# Which cluster a host belongs to. The survey and the steps both use it.
JOINING=/var/lib/gpuyard/joining
JOINED=/var/lib/gpuyard/joined

authority() { sha256sum < /etc/kubernetes/pki/ca.crt | cut -d' ' -f1; }

# Print the role in which gpuyard joined the host, `joining` if that was cut off, `foreign` for a node that
# someone else made, or nothing. Comparing the certificate authority tells a host that was reused since.
membership() {
  if [ -e "$JOINING" ]; then
    echo joining
  elif [ -e /etc/kubernetes/kubelet.conf ]; then
    if [ -e "$JOINED" ] && read -r role known < "$JOINED" && [ "$known" = "$(authority)" ]; then echo "$role"; else echo foreign; fi
  fi
}

# ctr, for the images and containers of the kubelet's containerd.
node_ctr() {
  socket=/run/k3s/containerd/containerd.sock
  [ -S "$socket" ] || socket=/run/containerd/containerd.sock
  [ -w "$socket" ] && timeout 3600 ctr --address "$socket" --namespace k8s.io "$@"
}

loaded_images() { node_ctr --timeout 20s images ls -q 'labels."gpuyard.io/loaded"'; }
