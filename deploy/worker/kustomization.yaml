# What workers have in common: a token, and nobody but the core to call them.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources:
  - ../server
  - policy.yaml
patches:
  - path: deployment.yaml
