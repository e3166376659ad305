apiVersion: apps/v1
kind: Deployment
metadata:
  name: leasehold
spec:
  template:
    spec:
      containers:
        - name: leasehold
          env:
            - name: LEASEHOLD_WORKER_LISTEN
              value: 0.0.0.0:7420
            - name: LEASEHOLD_WORKER_TOKEN_FILE
              value: /etc/leasehold/secrets/token
