{{- $name := include "baton.name" . }}
{{- $scope := dict "root" . "group" (include "baton.groups" . | fromJsonArray | first) }}
apiVersion: v1
kind: Pod
metadata:
  {{- $hook := dict "helm.sh/hook" "test" "helm.sh/hook-delete-policy" "before-hook-creation" }}
  {{- include "baton.metadata" (dict "root" . "name" (print $name "-test") "labels" (dict "app.kubernetes.io/component" "test") "annotations" $hook) | nindent 2 }}
spec:
  restartPolicy: Never
  {{- include "baton.podBasics" $scope | nindent 2 }}
  containers:
    - name: request
      {{- include "baton.containerBasics" $scope | nindent 6 }}
      command: [python, -c, {{ .Files.Get "files/request.py" | toJson }}]
      args: ["http://{{ $name }}.{{ .Release.Namespace }}.svc:{{ int .Values.service.port }}"]
      {{- if .Values.secrets.apiKey.name }}
      env:
        {{- include "baton.secretVariable" (dict "root" . "variable" "BATON_API_KEY" "secret" .Values.secrets.apiKey) | nindent 8 }}
      {{- end }}
      resources:
        requests: {cpu: 100m, memory: 128Mi}
        limits: {cpu: "1", memory: 128Mi}
