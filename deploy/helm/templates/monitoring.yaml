{{- $name := include "baton.name" . }}
{{- with .Values.monitoring.serviceMonitor }}
{{- if .enabled }}
---
apiVersion: monitoring.coreos.com/v1
kind: ServiceMonitor
metadata:
  {{- include "baton.metadata" (dict "root" $ "name" $name "labels" .labels) | nindent 2 }}
spec:
  jobLabel: baton/job
  selector:
    matchLabels:
      {{- include "baton.selector" $ | nindent 6 }}
  endpoints:
    - {port: http, path: /metrics, interval: {{ quote .interval }}}
    {{- $interval := .interval }}
    {{- $engines := 1 }}
    {{- range include "baton.groups" $ | fromJsonArray }}
    {{- $engines = max $engines .engines }}
    {{- end }}
    {{- range untilStep 1 (int $engines) 1 }}
    - {port: http-{{ . }}, path: /metrics, interval: {{ quote $interval }}}
    {{- end }}
{{- end }}
{{- end }}
{{- with .Values.monitoring.dashboard }}
{{- if .enabled }}
---
apiVersion: v1
kind: ConfigMap
metadata:
  {{- include "baton.metadata" (dict "root" $ "name" (print $name "-dashboard") "labels" .labels) | nindent 2 }}
data:
  baton.json: {{ $.Files.Get "files/dashboard.json" | required "the chart lacks files/dashboard.json" | toJson }}
{{- end }}
{{- end }}
