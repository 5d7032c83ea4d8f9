{{- range $group := include "baton.groups" . | fromJsonArray }}
{{- $labels := merge (dict "baton/job" $group.job) $group.selector }}
---
apiVersion: v1
kind: Service
{{- if eq $group.role "router" }}
metadata:
  {{- include "baton.metadata" (dict "root" $ "name" (include "baton.name" $) "labels" $labels "annotations" $.Values.service.annotations) | nindent 2 }}
spec:
  type: {{ $.Values.service.type }}
  ports:
    - {name: http, port: {{ int $.Values.service.port }}, targetPort: http}
{{- else }}
metadata:
  {{- include "baton.metadata" (dict "root" $ "name" $group.name "labels" $labels) | nindent 2 }}
spec:
  clusterIP: None
  {{- /* Routers judge readiness themselves, and must still find a drained worker to resume it. */}}
  publishNotReadyAddresses: true
  ports:
    - {name: http, port: {{ int $group.port }}, targetPort: http}
{{- end }}
  selector:
    {{- toYaml $group.selector | nindent 4 }}
{{- end }}
