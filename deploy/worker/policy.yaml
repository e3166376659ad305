apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: leasehold
spec:
  podSelector:
    matchLabels:
      app.kubernetes.io/name: leasehold
  policyTypes: [Ingress]
  ingress:
    - ports:
        - port: grpc
      from:
        # An expression, since Kustomize would write the worker's own labels into `matchLabels`.
        - podSelector:
            matchExpressions:
              - key: app.kubernetes.io/component
                operator: In
                values: [core]
    - ports:
        - port: metrics
