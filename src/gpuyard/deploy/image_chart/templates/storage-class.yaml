{{- with .Values.provisioner }}
apiVersion: storage.k8s.io/v1
kind: StorageClass
metadata: {name: {{ $.Values.storageClass | quote }}}
provisioner: {{ . | quote }}
reclaimPolicy: Delete
{{- end }}
