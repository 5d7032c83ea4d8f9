{{- range $kind, $cache := .Values.cache }}
{{- if $cache.claim.size }}
---
apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  {{- include "baton.metadata" (dict "root" $ "name" (printf "%s-%s" (include "baton.name" $) $kind)) | nindent 2 }}
spec:
  accessModes: [{{ $cache.claim.accessMode }}]
  {{- with $cache.claim.storageClassName }}
  storageClassName: {{ quote . }}
  {{- end }}
  resources:
    requests: {storage: {{ quote $cache.claim.size }}}
{{- end }}
{{- end }}
