{{- define "gpuyard.agent" -}}
{{ .Release.Name | trunc 40 | trimSuffix "-" }}-agent
{{- end }}

{{- define "gpuyard.metricsSecret" -}}
{{ .Values.metricsSecret | default (printf "%s-metrics" (include "gpuyard.agent" .)) }}
{{- end }}

{{- define "gpuyard.labels" -}}
app.kubernetes.io/name: gpuyard
app.kubernetes.io/instance: {{ .Release.Name | quote }}
app.kubernetes.io/version: {{ .Chart.AppVersion | quote }}
app.kubernetes.io/managed-by: {{ .Release.Service | quote }}
{{- end }}

{{/* As JSON: each pool with all its settings. Without pools there is one, for every node. */}}
{{- define "gpuyard.pools" -}}
{{- $pools := dict }}
{{- range $name, $pool := ternary (.Values.pools | default (dict "all" dict)) dict .Values.agents }}
  {{- $agent := deepCopy $.Values.agent }}
  {{- range $key, $value := $pool.agent }}{{ $_ := set $agent $key $value }}{{ end }}
  {{- $selector := merge (dict) ($pool.nodeSelector | default dict) $.Values.nodeSelector (dict "kubernetes.io/os" "linux") }}
  {{- $taint := $agent.startup_taint | default "gpuyard.io/not-ready" }}
  {{- $_ := set $pools $name (dict "agent" $agent "nodeSelector" $selector "hostnames" $pool.hostnames "taint" $taint) }}
{{- end }}
{{- toJson $pools }}
{{- end }}

{{- define "gpuyard.usesDra" -}}
{{- range include "gpuyard.pools" . | fromJson }}{{ if eq (.agent.mode | toString) "dra" }}true{{ end }}{{ end }}
{{- end }}

{{- define "gpuyard.server" -}}
{{ .Release.Name | trunc 40 | trimSuffix "-" }}-server
{{- end }}

{{- define "gpuyard.jobsNamespace" -}}
{{ .Values.server.jobsNamespace | default (printf "%s-jobs" .Release.Name) }}
{{- end }}

{{- define "gpuyard.image" -}}
{{- $repository := required "set image.repository to where you pushed the Containerfile's image" .Values.image.repository }}
{{- printf "%s:%v" $repository (.Values.image.tag | default .Chart.AppVersion) | quote }}
{{- end }}
