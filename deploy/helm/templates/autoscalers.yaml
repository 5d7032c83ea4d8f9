{{- $autoscaler := .Values.autoscaler }}
{{- range $group := rest (include "baton.groups" . | fromJsonArray) }}
{{- with $group.settings.autoscaling }}
{{- if .enabled }}
{{- $role := $group.role }}
{{- /* KEDA puts keda-hpa- before the name, and the result must fit a label. */}}
{{- $name := trunc 54 $group.name }}
{{- $series := include "baton.series" (dict "root" $ "role" $role) }}
---
apiVersion: keda.sh/v1alpha1
kind: ScaledObject
metadata:
  {{- include "baton.metadata" (dict "root" $ "name" $name) | nindent 2 }}
spec:
  scaleTargetRef: {{ toJson $group.workload }}
  minReplicaCount: {{ int .minReplicas }}
  maxReplicaCount: {{ int .maxReplicas }}
  advanced:
    horizontalPodAutoscalerConfig:
      behavior:
        {{- /* Scale up slowly: a worker takes minutes to start, and the queue meanwhile overstates the need. */}}
        scaleUp:
          policies: [{type: Pods, value: 1, periodSeconds: 60}, {type: Percent, value: 25, periodSeconds: 60}]
        scaleDown:
          stabilizationWindowSeconds: {{ int $autoscaler.scaleDownSeconds }}
          policies: [{type: Pods, value: 1, periodSeconds: 120}]
  {{- /* Maps each query to its threshold. KEDA follows the one that asks for the most workers. */}}
  {{- $triggers := dict }}
  {{- if eq $role "prefill" }}
  {{- $_ := set $triggers (printf "sum(avg_over_time(baton_worker_queued_prompt_tokens{%s}[1m]))" $series) (int .targetQueuedTokens) }}
  {{- else }}
  {{- /* These metrics are per engine, and KEDA counts workers, which may have several engines. */}}
  {{- $pools := int $group.engines }}
  {{- $share := ternary "" (printf " / %d" $pools) (eq $pools 1) }}
  {{- $_ := set $triggers (printf "sum(avg_over_time(baton_worker_kv_tokens_used{%s}[1m]) / baton_worker_kv_tokens_total{%s})%s" $series $series $share) .targetKvUsage }}
  {{- $_ := set $triggers (printf "sum(avg_over_time(baton_worker_load{%s}[1m]))%s" $series $share) (.targetLoad | default 0.8) }}
  {{- end }}
  triggers:
    {{- range $query, $threshold := $triggers }}
    - type: prometheus
      {{- /* Replicas = sum / threshold, which pods that are still starting do not distort. */}}
      metricType: AverageValue
      metadata:
        serverAddress: {{ quote $autoscaler.prometheusUrl }}
        query: {{ quote $query }}
        threshold: {{ quote $threshold }}
        {{- /* Missing metrics must not be taken for an idle fleet. */}}
        ignoreNullValues: "false"
        {{- with $autoscaler.authModes }}
        authModes: {{ quote . }}
        {{- end }}
      {{- with $autoscaler.triggerAuthentication }}
      authenticationRef: {name: {{ quote . }}}
      {{- end }}
    {{- end }}
{{- end }}
{{- end }}
{{- end }}
