# A service account with the Role in role.yaml, in the same namespace. For a worker that runs in
# another, create the account there and give the subject below that `namespace`.
apiVersion: v1
kind: ServiceAccount
metadata:
  name: leasehold-worker
---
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
    name: leasehold-worker
