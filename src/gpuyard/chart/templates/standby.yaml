{{- $database := .Values.server.database }}
{{- if and .Values.server.enabled $database.url }}
{{- $name := include "gpuyard.server" . }}
{{- if regexMatch "^[a-z]+://[^@?]*:[^@]*@|[?&](ssl)?password=" $database.url }}
{{- fail "server.database.url has a password; put that in the Secret that server.database.secret names" }}
{{- end }}
{{- if $database.standby }}
{{- with lookup "apps/v1" "Deployment" .Release.Namespace $name }}
{{- $hasMoved := contains "GPUYARD_DATABASE" (toJson .spec.template.spec) }}
{{- $isMoving := and .spec.template.spec.initContainers (not .status.availableReplicas) }}
{{- if or (not $hasMoved) $isMoving }}
{{- fail "the queue is still on the server's volume; upgrade with server.database.standby=false, which moves it, and wait until that server is ready" }}
{{- end }}
{{- end }}
{{- end }}
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: {{ $name | quote }}
  labels: {{- include "gpuyard.labels" . | nindent 4 }}
rules:
  # The leader labels its pod for the Service. The policy below allows no other change.
  - {apiGroups: [""], resources: [pods], verbs: [get, patch]}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  name: {{ $name | quote }}
  labels: {{- include "gpuyard.labels" . | nindent 4 }}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: {{ $name | quote }}}
subjects: [{kind: ServiceAccount, name: {{ $name | quote }}, namespace: {{ .Release.Namespace | quote }}}]
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata:
  name: {{ $name | quote }}
  labels: {{- include "gpuyard.labels" . | nindent 4 }}
spec:
  failurePolicy: Fail
  matchConstraints:
    resourceRules:
      - {apiGroups: [""], apiVersions: [v1], operations: [UPDATE], resources: [pods]}
  matchConditions:
    - name: from-the-server
      expression: {{ printf "request.userInfo.username == 'system:serviceaccount:%s:%s'" .Release.Namespace $name | quote }}
  variables:
    - {name: labels, expression: "object.metadata.?labels.orValue({})"}
    - {name: old, expression: "oldObject.metadata.?labels.orValue({})"}
  validations:
    - expression: >-
        oldObject.spec.serviceAccountName == {{ $name | squote }} && object.spec == oldObject.spec &&
        object.metadata.?annotations == oldObject.metadata.?annotations &&
        variables.labels.all(key, key == 'gpuyard.io/leader' || (key in variables.old && variables.labels[key] == variables.old[key])) &&
        variables.old.all(key, key == 'gpuyard.io/leader' || key in variables.labels)
      message: the server may change only the label gpuyard.io/leader of its own pods
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata:
  name: {{ $name | quote }}
  labels: {{- include "gpuyard.labels" . | nindent 4 }}
spec:
  policyName: {{ $name | quote }}
  validationActions: [Deny]
---
# A drain of nodes leaves one of the two.
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: {{ $name | quote }}
  labels: {{- include "gpuyard.labels" . | nindent 4 }}
spec:
  maxUnavailable: 1
  unhealthyPodEvictionPolicy: AlwaysAllow
  selector:
    matchLabels:
      app.kubernetes.io/instance: {{ .Release.Name | quote }}
      app.kubernetes.io/component: server
{{- end }}
