"""A cluster by kubeadm's own instructions, as an administrator would script it: no checks, no gpuyard."""

import json
import tomllib
from concurrent.futures import ThreadPoolExecutor

from gpuyard.bundle.contents import CNI_PLUGINS, KUBERNETES_PROGRAMS, RUNTIME_PROGRAMS
from tests.cluster.bundles import HOSTS

_ARCHITECTURE = HOSTS.architecture
_PROGRAMS = {"/usr/local/bin": KUBERNETES_PROGRAMS + RUNTIME_PROGRAMS, "/opt/cni/bin": CNI_PLUGINS}
_PREPARE = """
mkdir -p /root/packages /etc/containerd /etc/cni/net.d
tar -xf /root/packages.tar -C /root/packages
echo 'deb [trusted=yes] file:/root/packages ./' > /etc/apt/sources.list
apt-get -qq update
apt-get -qq install --no-install-recommends nftables
echo 1 > /proc/sys/net/ipv4/ip_forward
cat > /etc/containerd/config.toml << 'EOF'
version = 2
[plugins."io.containerd.grpc.v1.cri"]
sandbox_image = "{pause}"
restrict_oom_score_adj = true
disable_apparmor = true
cni = {{ bin_dir = "/opt/cni/bin" }}
containerd.runtimes.runc = {{ runtime_type = "io.containerd.runc.v2", options = {{ SystemdCgroup = true }} }}
EOF
echo '{network}' > /etc/cni/net.d/10-pods.conflist
cat > /etc/systemd/system/kubelet.service << 'EOF'
[Service]
EnvironmentFile=-/var/lib/kubelet/kubeadm-flags.env
ExecStart=/usr/local/bin/kubelet --bootstrap-kubeconfig=/etc/kubernetes/bootstrap-kubelet.conf \\
  --kubeconfig=/etc/kubernetes/kubelet.conf --config=/var/lib/kubelet/config.yaml $KUBELET_KUBEADM_ARGS
Restart=always
EOF
systemd-run --quiet --unit containerd -p Type=notify -p Delegate=yes -p KillMode=process containerd
"""
_KUBECTL = "kubectl --kubeconfig /etc/kubernetes/admin.conf"


def _send(host, file, command):
    with file.open("rb") as content:
        ssh = ["ssh", "-F", "ssh_config", host.name, f"sudo sh -ec '{command}'"]
        result = host.site.run(*ssh, stdin=content)
    assert result.returncode == 0, result.stderr


def _prepare(host, hosts, bundle):
    contents, number = bundle.contents, hosts.index(host)
    for folder, names in _PROGRAMS.items():
        for name in names:
            _send(host, bundle.program(name, _ARCHITECTURE), f"install -D /dev/stdin {folder}/{name}")
    _send(host, bundle.packages[HOSTS], "cat > /root/packages.tar")
    ipam = {"type": "host-local", "subnet": f"10.244.{number}.0/24"}
    bridge = {"type": "bridge", "bridge": "cni0", "isDefaultGateway": True, "ipam": ipam}
    network = json.dumps({"cniVersion": "1.0.0", "name": "pods", "plugins": [bridge]})
    routes = "".join(
        f"ip route add 10.244.{index}.0/24 via {peer.address}\n"
        for index, peer in enumerate(hosts)
        if peer is not host
    )
    host.sh(_PREPARE.format(pause=contents.pause_image, network=network) + routes)
    for name in contents.node_images + (() if number else contents.control_plane_images):
        if name not in (contents.gpuyard_image, contents.job_image):
            _send(host, bundle.image(name, _ARCHITECTURE), "ctr -n k8s.io images import -")


def _configuration(room, contents):
    settings = tomllib.loads(room.SETTINGS)["kubernetes"]
    kubeadm = {"apiVersion": "kubeadm.k8s.io/v1beta4"}
    cluster = {
        "kubernetesVersion": contents.kubernetes,
        "imageRepository": contents.image_repository,
        "etcd": {"local": {"imageTag": contents.etcd_tag}},
        "dns": {"imageTag": contents.coredns_tag},
        "networking": {"podSubnet": "10.244.0.0/16"},
    }
    kubelet = {"apiVersion": "kubelet.config.k8s.io/v1beta1", "kind": "KubeletConfiguration"}
    proxy = {"apiVersion": "kubeproxy.config.k8s.io/v1alpha1", "kind": "KubeProxyConfiguration"}
    documents = [
        {**kubeadm, "kind": "InitConfiguration", "nodeRegistration": {"taints": []}},
        {**kubeadm, "kind": "ClusterConfiguration", **cluster},
        {**kubelet, **settings["kubelet"]},
        {**proxy, "mode": "nftables", **settings["kube_proxy"]},
    ]
    return "\n---\n".join(map(json.dumps, documents))


def form_cluster(room, bundle):
    """Prepares the hosts side by side. Returns once all nodes are ready and DNS runs."""
    first, *others = room.hosts
    with ThreadPoolExecutor(len(room.hosts)) as pool:
        list(pool.map(lambda host: _prepare(host, room.hosts, bundle), room.hosts))
        first.sh(f"echo '{_configuration(room, bundle.contents)}' > init.yaml")
        first.sh("kubeadm init --config init.yaml")
        join = first.sh("kubeadm token create --print-join-command")
        list(pool.map(lambda host: host.sh(join), others))
    first.sh(f"{_KUBECTL} wait --for condition=Ready nodes --all --timeout 120s")
    first.sh(f"{_KUBECTL} -n kube-system rollout status deployment coredns --timeout 120s")
