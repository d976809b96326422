{{- if .Values.server.enabled }}
{{- $name := include "gpuyard.server" . | quote }}
{{- $jobs := include "gpuyard.jobsNamespace" . }}
{{- if eq $jobs .Release.Namespace }}
{{- fail "server.jobsNamespace must not be the release's own: whoever creates pods there can act as the agent" }}
{{- end }}
{{- if not .Values.server.jobsNamespace }}
apiVersion: v1
kind: Namespace
metadata:
  name: {{ $jobs | quote }}
  labels: {{- include "gpuyard.labels" . | nindent 4 }}
  # It may hold running jobs, and the claims of shared volumes.
  annotations: {helm.sh/resource-policy: keep}
{{- end }}
---
apiVersion: v1
kind: ServiceAccount
metadata:
  name: {{ $name }}
  labels: {{- include "gpuyard.labels" . | nindent 4 }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: {{ $name }}
  labels: {{- include "gpuyard.labels" . | nindent 4 }}
rules:
  - {apiGroups: [""], resources: [nodes, pods], verbs: [list, watch]}
  - {apiGroups: [resource.k8s.io], resources: [resourceslices, resourceclaims], verbs: [list, watch]}
  - {apiGroups: [authentication.k8s.io], resources: [tokenreviews], verbs: [create]}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: {{ $name }}
  labels: {{- include "gpuyard.labels" . | nindent 4 }}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: {{ $name }}}
subjects: [{kind: ServiceAccount, name: {{ $name }}, namespace: {{ .Release.Namespace | quote }}}]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: {{ $name }}
  namespace: {{ $jobs | quote }}
  labels: {{- include "gpuyard.labels" . | nindent 4 }}
rules:
  - {apiGroups: [""], resources: [pods], verbs: [create, delete]}
  # A WebSocket begins with a GET. Newer API servers ask for `create` as well.
  - {apiGroups: [""], resources: [pods/exec, pods/portforward], verbs: [get, create]}
  - {apiGroups: [""], resources: [secrets], verbs: [create, delete, list]}
  - {apiGroups: [resource.k8s.io], resources: [resourceclaims], verbs: [create, delete]}
  - {apiGroups: [""], resources: [resourcequotas, limitranges], verbs: [list]}
  - {apiGroups: [coordination.k8s.io], resources: [leases], verbs: [get, create, update, delete]}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  name: {{ $name }}
  namespace: {{ $jobs | quote }}
  labels: {{- include "gpuyard.labels" . | nindent 4 }}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: {{ $name }}}
subjects: [{kind: ServiceAccount, name: {{ $name }}, namespace: {{ .Release.Namespace | quote }}}]
---
# The agents report their nodes' load in Leases.
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: {{ $name }}
  namespace: kube-node-lease
  labels: {{- include "gpuyard.labels" . | nindent 4 }}
rules:
  - {apiGroups: [coordination.k8s.io], resources: [leases], verbs: [list, watch]}
  # They all watch this one for their turns to repair.
  - {apiGroups: [coordination.k8s.io], resources: [leases], resourceNames: [gpuyard-repair], verbs: [get, create, update]}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  name: {{ $name }}
  namespace: kube-node-lease
  labels: {{- include "gpuyard.labels" . | nindent 4 }}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: {{ $name }}}
subjects: [{kind: ServiceAccount, name: {{ $name }}, namespace: {{ .Release.Namespace | quote }}}]
{{- $class := lookup "scheduling.k8s.io/v1" "PriorityClass" "" "gpuyard-demand" }}
{{- /* Another server may have made it. */}}
{{- if or (not $class) (eq (dig "metadata" "annotations" "meta.helm.sh/release-name" "" $class) .Release.Name) }}
---
apiVersion: scheduling.k8s.io/v1
kind: PriorityClass
metadata:
  name: gpuyard-demand
  labels: {{- include "gpuyard.labels" . | nindent 4 }}
value: -5
preemptionPolicy: Never
{{- end }}
{{- end }}
