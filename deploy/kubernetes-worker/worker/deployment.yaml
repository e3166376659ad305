apiVersion: apps/v1
kind: Deployment
metadata:
  name: leasehold
spec:
  template:
    spec:
      automountServiceAccountToken: true
      containers:
        - name: leasehold
          args: [worker, kubernetes]
          env:
            - name: LEASEHOLD_KUBERNETES_NAMESPACE
              value: leasehold-sandboxes
      volumes:
        - name: tls
          secret:
            secretName: leasehold-kubernetes-worker-tls
        - name: secrets
          secret:
            secretName: leasehold-kubernetes-worker
