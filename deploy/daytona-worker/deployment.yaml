apiVersion: apps/v1
kind: Deployment
metadata:
  name: leasehold
spec:
  template:
    spec:
      containers:
        - name: leasehold
          args: [worker, daytona]
          env:
            - name: LEASEHOLD_DAYTONA_API_URL
              value: https://app.daytona.io/api
            # Without it, each environment brings a key of its own.
            - name: DAYTONA_API_KEY
              valueFrom:
                secretKeyRef:
                  name: leasehold-daytona-worker
                  key: api-key
                  optional: true
      volumes:
        - name: tls
          secret:
            secretName: leasehold-daytona-worker-tls
        - name: secrets
          secret:
            secretName: leasehold-daytona-worker
