{{- range $role := include "baton.roles" . | fromJsonArray }}
{{- $budget := (include "baton.settings" (dict "root" $ "role" $role) | fromJson).disruptionBudget }}
{{- if $budget.enabled }}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  {{- include "baton.metadata" (dict "root" $ "name" (printf "%s-%s" (include "baton.name" $) $role)) | nindent 2 }}
spec:
  maxUnavailable: {{ toJson $budget.maxUnavailable }}
  unhealthyPodEvictionPolicy: AlwaysAllow
  selector:
    matchLabels:
      {{- include "baton.selector" $ | nindent 6 }}
      app.kubernetes.io/component: {{ $role }}
{{- end }}
{{- end }}
