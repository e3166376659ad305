apiVersion: apps/v1
kind: Deployment
metadata:
  name: leasehold
spec:
  replicas: 2
  strategy:
    rollingUpdate:
      maxSurge: 1
      maxUnavailable: 0
  template:
    metadata:
      annotations:
        prometheus.io/scrape: "true"
        prometheus.io/port: "9464"
    spec:
      serviceAccountName: leasehold
      # They would be LEASEHOLD_* variables.
      enableServiceLinks: false
      terminationGracePeriodSeconds: 45
      securityContext:
        runAsNonRoot: true
        runAsUser: 65532
        runAsGroup: 65532
        fsGroup: 65532
        seccompProfile:
          type: RuntimeDefault
      topologySpreadConstraints:
        - topologyKey: kubernetes.io/hostname
          maxSkew: 1
          whenUnsatisfiable: ScheduleAnyway
          labelSelector:
            matchLabels: {}
      containers:
        - name: leasehold
          image: leasehold
          env:
            - name: LEASEHOLD_TLS_CERT
              value: /etc/leasehold/tls/tls.crt
            - name: LEASEHOLD_TLS_KEY
              value: /etc/leasehold/tls/tls.key
            - name: LEASEHOLD_METRICS_LISTEN
              value: 0.0.0.0:9464
            - name: LEASEHOLD_LOG_FORMAT
              value: json
          ports:
            - name: grpc
              containerPort: 7420
            - name: metrics
              containerPort: 9464
          # Ten minutes, since a replica may have migrations to apply.
          startupProbe:
            httpGet:
              port: metrics
              path: /livez
            periodSeconds: 2
            failureThreshold: 300
          # It does not depend on Postgres or a backend, whose outage no restart would mend.
          livenessProbe:
            httpGet:
              port: metrics
              path: /livez
            timeoutSeconds: 5
          # The port closes when a replica drains. The kubelet's gRPC probe does not speak TLS.
          readinessProbe:
            tcpSocket:
              port: grpc
            periodSeconds: 2
          lifecycle:
            # The Service must stop sending connections before the port closes.
            preStop:
              sleep:
                seconds: 5
          resources:
            requests:
              cpu: 100m
              memory: 128Mi
            limits:
              # Room for the default --max-data-streams, all stalled in both directions.
              memory: 4Gi
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities:
              drop: [ALL]
          volumeMounts:
            - name: tls
              mountPath: /etc/leasehold/tls
              readOnly: true
            - name: secrets
              mountPath: /etc/leasehold/secrets
              readOnly: true
            - name: tmp
              mountPath: /tmp
      volumes:
        - name: tls
          secret:
            defaultMode: 0440
        - name: secrets
          secret:
            defaultMode: 0440
        - name: tmp
          emptyDir: {}
