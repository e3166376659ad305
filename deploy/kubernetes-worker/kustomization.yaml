# The Kubernetes worker, and a namespace for its sandboxes. It has no rights in its own.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources:
  - sandboxes
  - worker
