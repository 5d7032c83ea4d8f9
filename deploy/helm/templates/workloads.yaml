{{- $groups := include "baton.groups" . | fromJsonArray }}
{{- /* A router is ready only once workers are, so every rollout may take as long as the slowest. */}}
{{- $longest := 0 }}
{{- range $groups }}
{{- $longest = max $longest (add (.settings.startupSeconds | default 0) .settings.drainSeconds .settings.minReadySeconds) }}
{{- end }}
{{- range $group := $groups }}
{{- $settings := $group.settings }}
---
{{- $workload := $group.workload }}
{{- $pace := pick $settings "maxSurge" "maxUnavailable" }}
{{- $pod := include "baton.pod" (dict "root" $ "group" $group) }}
apiVersion: {{ $workload.apiVersion }}
kind: {{ $workload.kind }}
metadata:
  {{- include "baton.metadata" (dict "root" $ "name" $workload.name "labels" $group.selector) | nindent 2 }}
spec:
  {{- if dig "autoscaling" "enabled" false $settings }}
  {{- /* Leaving the field out would shrink the role to one pod when autoscaling is turned on. */}}
  {{- with and ($.Capabilities.APIVersions.Has $workload.apiVersion) (lookup $workload.apiVersion $workload.kind $.Release.Namespace $workload.name) }}
  replicas: {{ int .spec.replicas }}
  {{- end }}
  {{- else }}
  replicas: {{ int $group.replicas }}
  {{- end }}
  {{- if $group.spans }}
  {{- /* The first host cannot turn ready without the others. */}}
  startupPolicy: LeaderCreated
  rolloutStrategy:
    type: RollingUpdate
    rollingUpdateConfiguration: {{ toJson $pace }}
  leaderWorkerTemplate:
    size: {{ int $settings.hosts }}
    restartPolicy: RecreateGroupOnPodRestart
    workerTemplate:
      {{- $pod | nindent 6 }}
  {{- else }}
  minReadySeconds: {{ int $settings.minReadySeconds }}
  {{- /* The ten minutes are for pulling the image. */}}
  progressDeadlineSeconds: {{ add $longest 600 }}
  strategy:
    type: RollingUpdate
    rollingUpdate: {{ toJson $pace }}
  selector:
    matchLabels:
      {{- toYaml $group.selector | nindent 6 }}
  template:
    {{- $pod | nindent 4 }}
  {{- end }}
{{- end }}
