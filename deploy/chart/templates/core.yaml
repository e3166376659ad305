{{- define "leasehold.core.env" -}}
- name: LEASEHOLD_LISTEN
  value: 0.0.0.0:7420
- name: LEASEHOLD_ENCRYPTION_KEY_FILE
  value: /etc/leasehold/secrets/encryption-key
- name: LEASEHOLD_DATABASE_URL
  valueFrom:
    secretKeyRef:
      name: leasehold-core
      key: database-url
{{ include "leasehold.urls" . }}
{{- end }}

{{- include "leasehold.server" (dict
  "root" . "component" "core" "values" .Values.core "args" (list "serve") "env" "leasehold.core.env"
  "port" (dict "name" "grpc" "container" 7420 "service" 7420) "hosts" (compact (list .Values.core.host))) }}
