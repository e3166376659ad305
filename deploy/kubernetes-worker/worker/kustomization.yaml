# Two workers whose sandboxes are pods of this cluster.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
namespace: leasehold
nameSuffix: -kubernetes-worker
labels:
  - pairs:
      app.kubernetes.io/component: kubernetes-worker
    includeSelectors: true
resources:
  - ../../worker
patches:
  - path: deployment.yaml
