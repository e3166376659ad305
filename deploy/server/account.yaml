apiVersion: v1
kind: ServiceAccount
metadata:
  name: leasehold
automountServiceAccountToken: false
