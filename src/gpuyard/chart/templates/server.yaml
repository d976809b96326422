{{- if .Values.server.enabled }}
{{- $name := include "gpuyard.server" . }}
{{- $server := .Values.server }}
{{- $database := $server.database }}
{{- $hasStandby := and $database.url $database.standby }}
{{- $tls := $server.tlsSecret | default (printf "%s-tls" $name) }}
{{- /* The volume holds the queue and all history. */}}
{{- $kept := dict "helm.sh/resource-policy" "keep" }}
{{- with .Values.up.spec }}{{ $_ := set $kept "gpuyard.io/spec" . }}{{ end }}
apiVersion: v1
kind: ConfigMap
metadata:
  name: {{ $name | quote }}
  labels: {{- include "gpuyard.labels" . | nindent 4 }}
data:
  config.toml: {{ $server.config | toJson }}
{{- if not $server.tlsSecret }}
---
apiVersion: v1
kind: Secret
type: kubernetes.io/tls
metadata:
  name: {{ $tls | quote }}
  labels: {{- include "gpuyard.labels" . | nindent 4 }}
{{- /* Clients pin the certificate, so an upgrade keeps it. */}}
{{- with lookup "v1" "Secret" .Release.Namespace $tls }}
data: {{ toJson .data }}
{{- else }}
{{- $service := printf "%s.%s" $name .Release.Namespace }}
{{- $names := list "localhost" $service (printf "%s.svc" $service) }}
{{- $addresses := list "127.0.0.1" }}
{{- range $server.hostnames }}
{{- if regexMatch "^[0-9.]+$|:" . }}{{ $addresses = append $addresses . }}{{ else }}{{ $names = append $names . }}{{ end }}
{{- end }}
{{- $authority := genCA "gpuyard" 3650 }}
{{- $made := genSignedCert $name $addresses $names 3650 $authority }}
data: {{ dict "tls.crt" (b64enc $made.Cert) "tls.key" (b64enc $made.Key) "ca.crt" (b64enc $authority.Cert) | toJson }}
{{- end }}
{{- end }}
{{- if not $hasStandby }}
{{- $local := $server.storage.local }}
{{- if $local.node }}
---
apiVersion: v1
kind: PersistentVolume
metadata:
  name: {{ $name | quote }}
  labels: {{- include "gpuyard.labels" . | nindent 4 }}
  annotations: {{ merge (dict "gpuyard.io/node" $local.node) $kept | toJson }}
spec:
  accessModes: [ReadWriteOncePod]
  capacity: {storage: {{ $server.storage.size | quote }}}
  claimRef: {namespace: {{ .Release.Namespace | quote }}, name: {{ $name | quote }}}
  local: {path: {{ required "set server.storage.local.path" $local.path | quote }}}
  nodeAffinity:
    required:
      nodeSelectorTerms:
        - matchExpressions: [{key: kubernetes.io/hostname, operator: In, values: [{{ $local.node | quote }}]}]
{{- end }}
---
apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  name: {{ $name | quote }}
  labels: {{- include "gpuyard.labels" . | nindent 4 }}
  annotations: {{ toJson $kept }}
spec:
  # Two servers on one database would each start every job.
  accessModes: [ReadWriteOncePod]
  resources: {requests: {storage: {{ $server.storage.size | quote }}}}
  {{- if $local.node }}
  storageClassName: ""
  volumeName: {{ $name | quote }}
  {{- else if $server.storage.className }}
  storageClassName: {{ $server.storage.className | quote }}
  {{- end }}
{{- end }}
---
apiVersion: v1
kind: Service
metadata:
  name: {{ $name | quote }}
  labels: {{- include "gpuyard.labels" . | nindent 4 }}
  annotations: {{ toJson $server.serviceAnnotations }}
spec:
  type: {{ $server.serviceType }}
  {{- with $server.loadBalancerSourceRanges }}
  loadBalancerSourceRanges: {{ toJson . }}
  {{- end }}
  selector:
    app.kubernetes.io/instance: {{ .Release.Name | quote }}
    app.kubernetes.io/component: server
    {{- if $database.url }}
    gpuyard.io/leader: "true"
    {{- end }}
  ports: [{name: https, port: 8750, targetPort: https{{ with $server.nodePort }}, nodePort: {{ int . }}{{ end }}}]
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: {{ $name | quote }}
  labels: {{- include "gpuyard.labels" . | nindent 4 }}
spec:
  {{- if $hasStandby }}
  replicas: 2
  strategy: {type: RollingUpdate, rollingUpdate: {maxSurge: 0, maxUnavailable: 1}}
  {{- else }}
  replicas: 1
  strategy: {type: Recreate}
  {{- end }}
  selector:
    matchLabels:
      app.kubernetes.io/instance: {{ .Release.Name | quote }}
      app.kubernetes.io/component: server
  template:
    metadata:
      labels:
        {{- include "gpuyard.labels" . | nindent 8 }}
        app.kubernetes.io/component: server
      annotations:
        gpuyard.io/settings: {{ sha256sum $server.config | quote }}
    spec:
      serviceAccountName: {{ $name | quote }}
      # A Service called gpuyard-server would set variables that look like gpuyard's own.
      enableServiceLinks: false
      imagePullSecrets: {{ toJson .Values.imagePullSecrets }}
      nodeSelector: {{ merge (dict) $server.nodeSelector (dict "kubernetes.io/os" "linux") | toJson }}
      tolerations: {{ toJson $server.tolerations }}
      {{- if $hasStandby }}
      # On different nodes, unless there is only one.
      topologySpreadConstraints:
        - maxSkew: 1
          topologyKey: kubernetes.io/hostname
          whenUnsatisfiable: DoNotSchedule
          nodeTaintsPolicy: Honor
          matchLabelKeys: [pod-template-hash]
          labelSelector:
            matchLabels: {app.kubernetes.io/instance: {{ .Release.Name | quote }}, app.kubernetes.io/component: server}
      {{- end }}
      securityContext:
        runAsNonRoot: true
        runAsUser: 65532
        runAsGroup: 65532
        fsGroup: 65532
        # Or each start would open the server's files to the group.
        fsGroupChangePolicy: OnRootMismatch
        seccompProfile: {type: RuntimeDefault}
      containers:
        - name: server
          image: {{ include "gpuyard.image" . }}
          imagePullPolicy: {{ .Values.image.pullPolicy }}
          args:
            - serve
            - --in-cluster
            - {{ printf "--namespace=%s" (include "gpuyard.jobsNamespace" .) | quote }}
            - --listen=0.0.0.0:8750
            - --tls-cert=/etc/gpuyard-tls/tls.crt
            - --tls-key=/etc/gpuyard-tls/tls.key
          env: &env
            - {name: GPUYARD_HOME, value: /data/home}
            {{- with $database.url }}
            - {name: GPUYARD_DATABASE, value: {{ replace "$" "$$" . | quote }}}
            - {name: GPUYARD_DATABASE_PASSWORD_FILE, value: /etc/gpuyard-database/password}
            - {name: POD_NAME, valueFrom: {fieldRef: {fieldPath: metadata.name}}}
            - {name: GPUYARD_SERVER_POD, value: {{ printf "%s/$(POD_NAME)" $.Release.Namespace | quote }}}
            {{- end }}
            {{- range $server.extraEnv }}
            - {{ toJson . }}
            {{- end }}
          ports: [{name: https, containerPort: 8750}]
          # It reads the whole cluster and its queue before it answers.
          startupProbe: {httpGet: {path: /livez, port: https, scheme: HTTPS}, periodSeconds: 1, failureThreshold: 600}
          livenessProbe: {httpGet: {path: /livez, port: https, scheme: HTTPS}, periodSeconds: 20, timeoutSeconds: 15}
          readinessProbe: {httpGet: {path: /livez, port: https, scheme: HTTPS}, periodSeconds: 5, timeoutSeconds: 5}
          resources: {{ toJson $server.resources }}
          terminationMessagePolicy: FallbackToLogsOnError
          securityContext: &limits {allowPrivilegeEscalation: false, readOnlyRootFilesystem: true, capabilities: {drop: [ALL]}}
          volumeMounts: &mounts
            - {name: data, mountPath: /data}
            - {name: settings, mountPath: /etc/gpuyard, readOnly: true}
            - {name: tls, mountPath: /etc/gpuyard-tls, readOnly: true}
            - {name: tmp, mountPath: /tmp}
            {{- if $database.url }}
            - {name: database, mountPath: /etc/gpuyard-database, readOnly: true}
            {{- end }}
            {{- if $server.backupClaim }}
            - {name: backups, mountPath: /backups}
            {{- end }}
      {{- if and $database.url (not $hasStandby) }}
      initContainers:
        - name: move-database
          image: {{ include "gpuyard.image" . }}
          imagePullPolicy: {{ .Values.image.pullPolicy }}
          command: [sh, -c, '[ ! -e /data/home/jobs.db ] || exec gpuyard move-database "$GPUYARD_DATABASE"']
          env: *env
          resources: {{ toJson $server.resources }}
          terminationMessagePolicy: FallbackToLogsOnError
          securityContext: *limits
          volumeMounts: *mounts
      {{- end }}
      volumes:
        {{- if $hasStandby }}
        - {name: data, emptyDir: {}}
        {{- else }}
        - {name: data, persistentVolumeClaim: {claimName: {{ $name | quote }}}}
        {{- end }}
        {{- if $database.url }}
        - {name: database, secret: {secretName: {{ $database.secret | quote }}, defaultMode: 288, optional: true}}
        {{- end }}
        {{- with $server.backupClaim }}
        - {name: backups, persistentVolumeClaim: {claimName: {{ . | quote }}}}
        {{- end }}
        - {name: settings, configMap: {name: {{ $name | quote }}}}
        - {name: tls, secret: {secretName: {{ $tls | quote }}, defaultMode: 288}}
        - {name: tmp, emptyDir: {}}
{{- end }}
