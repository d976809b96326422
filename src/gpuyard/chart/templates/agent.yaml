{{- range $name, $pool := include "gpuyard.pools" . | fromJson }}
{{- $fullName := printf "%s-%s" (include "gpuyard.agent" $) ($name | lower | replace "_" "-") }}
{{- $kubeletDir := $pool.agent.kubelet_dir | default $.Values.kubeletDir }}
{{- $cdiDir := $pool.agent.cdi_dir | default "/run/cdi" }}
---
apiVersion: v1
kind: ConfigMap
metadata:
  name: {{ $fullName | quote }}
  labels: {{- include "gpuyard.labels" $ | nindent 4 }}
data:
  agent.json: {{ toJson $pool.agent | quote }}
---
apiVersion: apps/v1
kind: DaemonSet
metadata:
  name: {{ $fullName | quote }}
  labels: {{- include "gpuyard.labels" $ | nindent 4 }}
spec:
  selector:
    matchLabels:
      app.kubernetes.io/instance: {{ $.Release.Name | quote }}
      app.kubernetes.io/component: agent
      gpuyard.io/pool: {{ $name | quote }}
  # No surge: a node takes one agent at a time.
  updateStrategy: {type: RollingUpdate, rollingUpdate: {maxUnavailable: 10%, maxSurge: 0}}
  template:
    metadata:
      labels:
        {{- include "gpuyard.labels" $ | nindent 8 }}
        app.kubernetes.io/component: agent
        gpuyard.io/pool: {{ $name | quote }}
      annotations:
        # New settings roll out like a new image, so that bad ones stop at the first nodes.
        gpuyard.io/settings: {{ toJson $pool.agent | sha256sum | quote }}
        prometheus.io/scrape: "true"
        prometheus.io/port: {{ $.Values.port | quote }}
    spec:
      serviceAccountName: {{ include "gpuyard.agent" $ | quote }}
      priorityClassName: {{ $.Values.priorityClassName | quote }}
      # The driver names a GPU's processes by the host's pids, and may hide those that its caller can't see.
      hostPID: true
      hostNetwork: {{ $.Values.hostNetwork }}
      imagePullSecrets: {{ toJson $.Values.imagePullSecrets }}
      nodeSelector: {{ toJson $pool.nodeSelector }}
      tolerations: {{ append $.Values.tolerations (dict "key" $pool.taint "operator" "Exists") | toJson }}
      {{- with $pool.hostnames }}
      affinity:
        nodeAffinity:
          requiredDuringSchedulingIgnoredDuringExecution:
            nodeSelectorTerms:
              - matchExpressions: [{key: kubernetes.io/hostname, operator: In, values: {{ toJson . }}}]
      {{- end }}
      containers:
        - name: agent
          image: {{ include "gpuyard.image" $ }}
          imagePullPolicy: {{ $.Values.image.pullPolicy }}
          args:
            - agent
            - --node=$(NODE_NAME)
            - --config=/etc/gpuyard/agent.json
            - {{ printf "--kubelet-dir=%s" $kubeletDir | quote }}
            - --listen=:{{ $.Values.port }}
            - --metrics-token-file=/etc/gpuyard-metrics/token
          env:
            - {name: NODE_NAME, valueFrom: {fieldRef: {fieldPath: spec.nodeName}}}
            - {name: GPUYARD_HOST_MOUNT, value: /host}
            {{- range $.Values.extraEnv }}
            - {{ toJson . }}
            {{- end }}
          ports: [{name: metrics, containerPort: {{ $.Values.port }}}]
          # NVML can take minutes to start on a large node.
          startupProbe: {httpGet: {path: /healthz, port: metrics}, periodSeconds: 2, failureThreshold: 150}
          livenessProbe: {httpGet: {path: /healthz, port: metrics}, periodSeconds: 20, timeoutSeconds: 10}
          readinessProbe: {httpGet: {path: /readyz, port: metrics}, periodSeconds: 5, timeoutSeconds: 5}
          resources: {{ toJson $.Values.resources }}
          terminationMessagePolicy: FallbackToLogsOnError
          # It opens every GPU and the kernel's log, and runs the host's NVML and nvidia-ctk in the host's root.
          securityContext: {privileged: true, readOnlyRootFilesystem: true}
          volumeMounts:
            - {name: settings, mountPath: /etc/gpuyard, readOnly: true}
            - {name: metrics-token, mountPath: /etc/gpuyard-metrics, readOnly: true}
            # Without propagation, these two would keep other pods' volumes from being unmounted.
            - {name: host, mountPath: /host, readOnly: true, mountPropagation: HostToContainer}
            - {name: kubelet, mountPath: {{ $kubeletDir | quote }}, mountPropagation: HostToContainer}
            - {name: device-plugins, mountPath: /var/lib/kubelet/device-plugins}
            - {name: cdi, mountPath: {{ $cdiDir | quote }}}
            - {name: state, mountPath: /var/lib/gpuyard}
      volumes:
        - {name: settings, configMap: {name: {{ $fullName | quote }}}}
        # Optional, so that GPUs are offered even if the Secret is missing. Nobody gets metrics then.
        - {name: metrics-token, secret: {secretName: {{ include "gpuyard.metricsSecret" $ | quote }}, optional: true}}
        - {name: host, hostPath: {path: /, type: Directory}}
        - {name: kubelet, hostPath: {path: {{ $kubeletDir | quote }}, type: Directory}}
        # The kubelet keeps this one here whatever its own folder is.
        - {name: device-plugins, hostPath: {path: /var/lib/kubelet/device-plugins, type: Directory}}
        - {name: cdi, hostPath: {path: {{ $cdiDir | quote }}, type: DirectoryOrCreate}}
        - {name: state, hostPath: {path: /var/lib/gpuyard, type: DirectoryOrCreate}}
{{- end }}
