apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  name: leasehold-worker
roleRef:
  apiGroup: rbac.authorization.k8s.io
  kind: Role
  name: leasehold-worker
subjects:
  - kind: ServiceAccount
    name: leasehold-kubernetes-worker
    namespace: leasehold
