# The core and both workers. docs/deploying.md has the secrets that they need.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources:
  - core
  - daytona-worker
  - kubernetes-worker
