{{- define "leasehold.gateway.env" -}}
- name: LEASEHOLD_GATEWAY_LISTEN
  value: 0.0.0.0:7421
- name: LEASEHOLD_ADDR
  value: https://leasehold-core.{{ .root.Release.Namespace }}.svc:7420
- name: LEASEHOLD_CA_CERT
  value: /etc/leasehold/secrets/ca.crt
{{ include "leasehold.urls" . }}
{{- end }}

{{- $gateway := .Values.gateway }}
{{- if $gateway.enabled }}
{{- if and (not $gateway.domain) (or $gateway.ingress.enabled .Values.certificates.enabled) }}
{{- fail "the gateway's Ingress and certificate need gateway.domain" }}
{{- end }}
{{- include "leasehold.server" (dict
  "root" . "component" "gateway" "values" $gateway "args" (list "gateway") "env" "leasehold.gateway.env"
  "port" (dict "name" "https" "container" 7421 "service" 443)
  "hosts" (compact (list (printf "*.%s" $gateway.domain) $gateway.consoleHost))) }}
{{- end }}
