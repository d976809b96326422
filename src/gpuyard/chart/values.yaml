image:
  # Where you pushed the image that the Containerfile builds.
  repository: ""
  # By default, the chart's version.
  tag: ""
  pullPolicy: IfNotPresent
imagePullSecrets: []

# False leaves the agent out, where something else offers the GPUs.
agents: true
# The agent's settings: the keys of [pools.NAME.agent] in cluster.toml.
agent: {}
# Without one, the agent runs on every Linux node, and offers nothing where there is no GPU.
nodeSelector: {}

# With pools, each gets a DaemonSet of its own, and other nodes get none. A pool has `agent`, which adds to the
# settings above, and `nodeSelector` or `hostnames`. `gpuyard chart --values cluster.toml` writes them.
pools: {}

# The start-up taint is tolerated besides these.
tolerations:
  - {key: nvidia.com/gpu, operator: Exists}
  - {key: amd.com/gpu, operator: Exists}

kubeletDir: /var/lib/kubelet
# Of /metrics, /healthz and /readyz.
port: 9400
# A Secret whose key `token` is the bearer token for /metrics. By default RELEASE-agent-metrics is created.
metricsSecret: ""
hostNetwork: false
priorityClassName: system-node-critical
resources:
  requests: {cpu: 10m, memory: 100Mi}
extraEnv: []

# The batch system's server.
server:
  enabled: false
  # The text of config.toml: `--set-file server.config=config.toml`.
  config: ""
  # One that exists. By default RELEASE-jobs is created.
  jobsNamespace: ""
  storage:
    size: 20Gi
    className: ""
    # In place of a storage class: a folder that exists on one node.
    local: {node: "", path: ""}
  database:
    # PostgreSQL's address, without the password, such as postgresql://gpuyard@db.example.com/gpuyard.
    url: ""
    # Its key `password` is the password. All of its keys are files in /etc/gpuyard-database.
    secret: gpuyard-database
    # Two servers and no volume. With false, one server keeps the volume, and moves its queue to PostgreSQL.
    standby: true
  # A claim to mount at /backups, for backup_folder in `config`. With a standby it has to be ReadWriteMany.
  backupClaim: ""
  serviceType: ClusterIP
  # With 0, Kubernetes chooses it.
  nodePort: 0
  serviceAnnotations: {}
  loadBalancerSourceRanges: []
  # Of type kubernetes.io/tls. By default a certificate is made for the Service, localhost and `hostnames`.
  tlsSecret: ""
  # Names or IP addresses.
  hostnames: []
  nodeSelector: {}
  tolerations: []
  resources:
    requests: {cpu: 100m, memory: 256Mi}
  extraEnv: []

# What `gpuyard up` records of a release that it manages.
up: {}
