{{- if .Values.networkPolicy.enabled }}
{{- $release := include "baton.selector" . | fromYaml }}
{{- $role := dict "key" "app.kubernetes.io/component" "operator" "In" "values" (list "prefill" "decode") }}
{{- $workers := dict "matchLabels" $release "matchExpressions" (list $role) }}
{{- $routers := dict "matchLabels" (merge (dict "app.kubernetes.io/component" "router") $release) }}
{{- $ports := list }}
{{- range rest (include "baton.groups" . | fromJsonArray) }}
{{- $ports = append $ports (int .port) }}
{{- end }}
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  {{- include "baton.metadata" (dict "root" . "name" (print (include "baton.name" .) "-workers")) | nindent 2 }}
spec:
  podSelector: {{ toJson $workers }}
  policyTypes: [Ingress]
  ingress:
    {{- /* Mooncake's ports are random, not every network plugin knows ranges, and roles can switch. */}}
    - from:
        - podSelector: {{ toJson $workers }}
    - from:
        - podSelector: {{ toJson $routers }}
      ports:
        {{- range $ports }}
        - {protocol: TCP, port: {{ . }}}
        - {protocol: TCP, port: {{ add1 . }}}
        {{- end }}
    {{- /* All that the HTTP port serves without the cluster secret is probes and metrics. */}}
    - ports:
        {{- range $ports }}
        - {protocol: TCP, port: {{ . }}}
        {{- end }}
      {{- with .Values.networkPolicy.metricsFrom }}
      from: {{ toJson . }}
      {{- end }}
{{- end }}
