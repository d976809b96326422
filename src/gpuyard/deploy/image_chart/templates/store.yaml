{{- $name := .Release.Name }}
{{- $user := dict "runAsNonRoot" true "runAsUser" 65532 "runAsGroup" 65532 "fsGroup" 65532 "seccompProfile" (dict "type" "RuntimeDefault") }}
{{- $limits := dict "allowPrivilegeEscalation" false "readOnlyRootFilesystem" true "capabilities" (dict "drop" (list "ALL")) }}
apiVersion: v1
kind: PersistentVolumeClaim
metadata: {name: {{ $name }}}
spec:
  accessModes: [ReadWriteOnce]
  # The smallest disk that all of the clouds make.
  resources: {requests: {storage: 20Gi}}
  {{- with .Values.storageClass }}
  storageClassName: {{ . | quote }}
  {{- end }}
---
apiVersion: v1
kind: Service
metadata: {name: {{ $name }}}
spec:
  selector: {app.kubernetes.io/instance: {{ $name }}, app.kubernetes.io/component: store}
  ports: [{port: {{ .Values.port }}}]
---
apiVersion: apps/v1
kind: Deployment
metadata: {name: {{ $name }}}
spec:
  strategy: {type: Recreate}
  selector:
    matchLabels: {app.kubernetes.io/instance: {{ $name }}, app.kubernetes.io/component: store}
  template:
    metadata:
      labels: {app.kubernetes.io/instance: {{ $name }}, app.kubernetes.io/component: store}
    spec:
      automountServiceAccountToken: false
      nodeSelector: {{ toJson .Values.nodeSelector }}
      tolerations: {{ toJson .Values.tolerations }}
      securityContext: {{ toJson $user }}
      terminationGracePeriodSeconds: 1
      containers:
        - name: store
          image: {{ .Values.image | quote }}
          command: [python3, -c, {{ toJson .Values.program }}, serve, /images, {{ .Values.port | quote }}]
          readinessProbe: {httpGet: {path: /v2/, port: {{ .Values.port }}}, periodSeconds: 2, timeoutSeconds: 5}
          resources: {requests: {cpu: 10m, memory: 32Mi}}
          securityContext: {{ toJson $limits }}
          terminationMessagePolicy: FallbackToLogsOnError
          volumeMounts: [{name: images, mountPath: /images}]
      volumes: [{name: images, persistentVolumeClaim: {claimName: {{ $name }}}}]
---
# A container runtime pulls without TLS only from its own machine, so each node gets a port that leads to the store.
apiVersion: apps/v1
kind: DaemonSet
metadata: {name: {{ $name }}}
spec:
  selector:
    matchLabels: {app.kubernetes.io/instance: {{ $name }}, app.kubernetes.io/component: relay}
  template:
    metadata:
      labels: {app.kubernetes.io/instance: {{ $name }}, app.kubernetes.io/component: relay}
    spec:
      automountServiceAccountToken: false
      hostNetwork: true
      nodeSelector: {{ toJson .Values.nodeSelector }}
      tolerations: [{operator: Exists}]
      securityContext: {{ toJson $user }}
      terminationGracePeriodSeconds: 1
      containers:
        - name: relay
          image: {{ .Values.image | quote }}
          command: [python3, -c, {{ toJson .Values.program }}, relay, $(GPUYARD_IMAGES_SERVICE_HOST), {{ .Values.port | quote }}]
          readinessProbe: {httpGet: {host: 127.0.0.1, path: /v2/, port: {{ .Values.port }}}, periodSeconds: 2, timeoutSeconds: 5}
          resources: {requests: {cpu: 1m, memory: 16Mi}}
          securityContext: {{ toJson $limits }}
          terminationMessagePolicy: FallbackToLogsOnError
