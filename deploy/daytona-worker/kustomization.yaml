# Two workers whose sandboxes are Daytona's.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
namespace: leasehold
nameSuffix: -daytona-worker
labels:
  - pairs:
      app.kubernetes.io/component: daytona-worker
    includeSelectors: true
resources:
  - ../worker
patches:
  - path: deployment.yaml
