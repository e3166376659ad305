# What the core and the workers have in common. Each adds its name, arguments and secrets.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
namespace: leasehold
labels:
  - pairs:
      app.kubernetes.io/name: leasehold
    includeSelectors: true
resources:
  - account.yaml
  - budget.yaml
  - deployment.yaml
  - service.yaml
