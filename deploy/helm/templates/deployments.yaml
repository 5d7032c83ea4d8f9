{{- $groups := include "baton.groups" . | fromJsonArray }}
{{- /* A router is ready only once workers are, so every rollout may take as long as the slowest. */}}
{{- $longest := 0 }}
{{- range $groups }}
{{- $longest = max $longest (add (.settings.startupSeconds | default 0) .settings.drainSeconds .settings.minReadySeconds) }}
{{- end }}
{{- range $group := $groups }}
{{- $settings := $group.settings }}
---
apiVersion: apps/v1
kind: Deployment
metadata:
  {{- include "baton.metadata" (dict "root" $ "name" $group.name "labels" $group.selector) | nindent 2 }}
spec:
  {{- if dig "autoscaling" "enabled" false $settings }}
  {{- /* Leaving the field out would shrink the role to one pod when autoscaling is turned on. */}}
  {{- with lookup "apps/v1" "Deployment" $.Release.Namespace $group.name }}
  replicas: {{ int .spec.replicas }}
  {{- end }}
  {{- else }}
  replicas: {{ int $group.replicas }}
  {{- end }}
  minReadySeconds: {{ int $settings.minReadySeconds }}
  {{- /* The ten minutes are for pulling the image. */}}
  progressDeadlineSeconds: {{ add $longest 600 }}
  strategy:
    type: RollingUpdate
    rollingUpdate: {{ pick $settings "maxSurge" "maxUnavailable" | toJson }}
  selector:
    matchLabels:
      {{- toYaml $group.selector | nindent 6 }}
  template:
    {{- include "baton.pod" (dict "root" $ "group" $group) | nindent 4 }}
{{- end }}
