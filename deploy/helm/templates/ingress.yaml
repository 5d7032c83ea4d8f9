{{- with .Values.ingress }}
{{- if .enabled }}
{{- $name := include "baton.name" $ }}
apiVersion: networking.k8s.io/v1
kind: Ingress
metadata:
  {{- include "baton.metadata" (dict "root" $ "name" $name "annotations" .annotations) | nindent 2 }}
spec:
  {{- with .className }}
  ingressClassName: {{ quote . }}
  {{- end }}
  {{- if .tlsSecretName }}
  tls:
    - hosts: [{{ quote .host }}]
      secretName: {{ quote .tlsSecretName }}
  {{- end }}
  rules:
    - host: {{ quote .host }}
      http:
        paths:
          {{- range .paths }}
          - path: {{ quote . }}
            pathType: Prefix
            backend:
              service: {name: {{ quote $name }}, port: {name: http}}
          {{- end }}
{{- end }}
{{- end }}
