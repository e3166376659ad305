{{/* The optional objects in front of a server. Its `hosts` are its names outside the cluster. */}}

{{- define "leasehold.certificate" }}
{{- $certificates := .root.Values.certificates }}
{{- if $certificates.enabled }}
{{- $isGateway := eq .component "gateway" }}
{{- $issuer := and $isGateway $certificates.gatewayIssuerRef | default $certificates.issuerRef }}
---
apiVersion: cert-manager.io/v1
kind: Certificate
metadata:
  {{- include "leasehold.metadata" . | nindent 2 }}
spec:
  secretName: leasehold-{{ .component }}-tls
  issuerRef:
    {{- $_ := required "set certificates.issuerRef.name" $issuer.name }}
    {{- toYaml $issuer | nindent 4 }}
  dnsNames:
    {{- range .hosts }}
    - {{ quote . }}
    {{- end }}
    {{- if not $isGateway }}
    - leasehold-{{ .component }}.{{ .root.Release.Namespace }}.svc
    # For `kubectl port-forward`.
    - localhost
    {{- end }}
{{- end }}
{{- end }}

{{- define "leasehold.ingress" }}
{{- if (.values.ingress).enabled }}
{{- $_ := required (printf "the Ingress of the %s needs %s.host" .component .component) (first .hosts) }}
---
apiVersion: networking.k8s.io/v1
kind: Ingress
metadata:
  {{- include "leasehold.metadata" . | nindent 2 }}
  {{- with .values.ingress.annotations }}
  annotations:
    {{- toYaml . | nindent 4 }}
  {{- end }}
spec:
  {{- with .values.ingress.className }}
  ingressClassName: {{ quote . }}
  {{- end }}
  tls:
    - hosts: {{ toJson .hosts }}
      secretName: leasehold-{{ .component }}-tls
  rules:
    {{- range .hosts }}
    - host: {{ quote . }}
      http:
        paths:
          - path: /
            pathType: Prefix
            backend:
              service:
                name: leasehold-{{ $.component }}
                port:
                  name: {{ $.port.name }}
    {{- end }}
{{- end }}
{{- end }}
