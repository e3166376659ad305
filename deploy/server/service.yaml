apiVersion: v1
kind: Service
metadata:
  name: leasehold
spec:
  ports:
    - name: grpc
      port: 7420
      targetPort: grpc
