{{- define "leasehold.urls" -}}
- name: LEASEHOLD_PREVIEW_URL
  {{- with .root.Values.gateway.domain }}
  value: {{ printf "https://*.%s" . | quote }}
  {{- else }}
  valueFrom:
    secretKeyRef:
      name: leasehold-gateway
      key: preview-url
      {{- if eq .component "core" }}
      optional: true
      {{- end }}
  {{- end }}
- name: LEASEHOLD_CONSOLE_URL
  {{- with .root.Values.gateway.consoleHost }}
  value: {{ printf "https://%s" . | quote }}
  {{- else }}
  valueFrom:
    secretKeyRef:
      name: leasehold-gateway
      key: console-url
      optional: true
  {{- end }}
{{- end }}
