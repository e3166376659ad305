apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: leasehold
spec:
  maxUnavailable: 1
  unhealthyPodEvictionPolicy: AlwaysAllow
  selector:
    matchLabels: {}
