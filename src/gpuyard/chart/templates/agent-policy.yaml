{{- $name := include "gpuyard.agent" . }}
{{- $taints := list }}
{{- range include "gpuyard.pools" . | fromJson }}{{ $taints = append $taints .taint }}{{ end }}
# RBAC can't say "its own node". A pod's token names the node that it runs on, and this holds each agent to that.
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata:
  name: {{ $name | quote }}
  labels: {{- include "gpuyard.labels" . | nindent 4 }}
spec:
  failurePolicy: Fail
  matchConstraints:
    resourceRules:
      - {apiGroups: [""], apiVersions: [v1], operations: [CREATE, UPDATE], resources: [nodes, nodes/status, events]}
      - {apiGroups: [resource.k8s.io], apiVersions: ["*"], operations: [CREATE, UPDATE, DELETE], resources: [resourceslices]}
      - {apiGroups: [coordination.k8s.io], apiVersions: ["*"], operations: [CREATE, UPDATE, DELETE], resources: [leases]}
  matchConditions:
    - name: is-an-agent
      expression: request.userInfo.username == "system:serviceaccount:{{ .Release.Namespace }}:{{ $name }}"
  variables:
    - name: node
      expression: request.userInfo.?extra["authentication.kubernetes.io/node-name"][0].orValue("")
    - {name: kind, expression: request.resource.resource}
    - {name: new, expression: dyn(object)}
    - {name: old, expression: dyn(oldObject)}
    - {name: both, expression: "[variables.new, variables.old].filter(each, each != null)"}
    - {name: taints, expression: "variables.both.map(each, each.spec.?taints.orValue([]))"}
    - {name: labels, expression: "variables.both.map(each, each.metadata.?labels.orValue({}))"}
    - {name: annotations, expression: "variables.both.map(each, each.metadata.?annotations.orValue({}))"}
  validations:
    - expression: variables.node != ""
      message: the agent's account works only from a pod
    - expression: >-
        variables.kind != "resourceslices" || variables.both.all(each,
          each.spec.?nodeName.orValue("") == variables.node && each.spec.pool.name == variables.node
          && each.spec.driver == "gpu.gpuyard.io")
      message: an agent may change only its own node's slices
    - expression: >-
        variables.kind != "events"
        || variables.new.involvedObject.kind == "Node" && variables.new.involvedObject.name == variables.node
      message: an agent may report only on its own node
    - expression: variables.kind != "leases" || request.name == "gpuyard." + variables.node
      message: an agent may report only its own node's load
    - expression: variables.kind != "nodes" || request.name == variables.node && variables.old != null
      message: an agent may change only its own node
    - expression: >-
        variables.kind != "nodes"
        || variables.taints[0].all(taint, taint in variables.taints[1])
        && variables.taints[1].all(taint, taint in variables.taints[0] || taint.key in {{ toJson (uniq $taints) }})
        {{- range list "spec.?unschedulable" "spec.?podCIDRs" "spec.?providerID" "metadata.?ownerReferences" "metadata.?finalizers" "status.?capacity" "status.?allocatable" "status.?addresses" "status.?daemonEndpoints" }}
        && variables.new.{{ . }} == variables.old.{{ . }}
        {{- end }}
        && variables.annotations.all(each, each.all(key,
          key == "gpuyard.io/repair" || variables.annotations[0][?key] == variables.annotations[1][?key]))
        && variables.new.status.?conditions.orValue([]).filter(each, !each.type.startsWith("GPUs"))
          == variables.old.status.?conditions.orValue([]).filter(each, !each.type.startsWith("GPUs"))
      message: an agent may change only its node's labels, its GPU conditions, its repair report and its start-up taint
    - expression: >-
        variables.kind != "nodes" || variables.labels.all(labels, labels.all(key,
          !key.matches("(^|[.])(kubernetes|k8s)[.]io/") || key.matches("(^|[.])feature[.]node[.]kubernetes[.]io/")
          || variables.labels[0][?key] == variables.labels[1][?key]))
      message: an agent may not change Kubernetes' own labels
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata:
  name: {{ $name | quote }}
  labels: {{- include "gpuyard.labels" . | nindent 4 }}
spec:
  policyName: {{ $name | quote }}
  validationActions: [Deny]
