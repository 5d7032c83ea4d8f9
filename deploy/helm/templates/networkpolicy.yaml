{{- if .Values.networkPolicy.enabled }}
{{- $release := include "baton.selector" . | fromYaml }}
{{- $role := dict "key" "app.kubernetes.io/component" "operator" "In" "values" (list "prefill" "decode") }}
{{- $workers := dict "matchLabels" $release "matchExpressions" (list $role) }}
{{- $routers := dict "matchLabels" (merge (dict "app.kubernetes.io/component" "router") $release) }}
{{- $http := list }}
{{- $routed := list }}
{{- range $group := rest (include "baton.groups" . | fromJsonArray) }}
{{- range until (int .engines) }}
{{- $http = append $http (add $group.port .) }}
{{- $routed = concat $routed (list (add $group.port .) (add $group.messagePort .)) }}
{{- end }}
{{- end }}
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  {{- include "baton.metadata" (dict "root" . "name" (print (include "baton.name" .) "-workers")) | nindent 2 }}
spec:
  podSelector: {{ toJson $workers }}
  policyTypes: [Ingress]
  ingress:
    {{- /* The ports of the gates and of NCCL are random, not every network plugin knows ranges, and roles can switch. */}}
    - from:
        - podSelector: {{ toJson $workers }}
    - from:
        - podSelector: {{ toJson $routers }}
      ports:
        {{- range uniq $routed }}
        - {protocol: TCP, port: {{ int . }}}
        {{- end }}
    {{- /* All that the HTTP port serves without the cluster secret is probes and metrics. */}}
    - ports:
        {{- range uniq $http }}
        - {protocol: TCP, port: {{ int . }}}
        {{- end }}
      {{- with .Values.networkPolicy.metricsFrom }}
      from: {{ toJson . }}
      {{- end }}
{{- end }}
