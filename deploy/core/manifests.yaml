# Written by deploy/render, from deploy/chart/templates/core.yaml.
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: leasehold-core
  namespace: leasehold
  labels:
    app.kubernetes.io/name: leasehold
    app.kubernetes.io/component: core
spec:
  maxUnavailable: 1
  unhealthyPodEvictionPolicy: AlwaysAllow
  selector:
    matchLabels:
      app.kubernetes.io/name: leasehold
      app.kubernetes.io/component: core
---
apiVersion: v1
kind: ServiceAccount
metadata:
  name: leasehold-core
  namespace: leasehold
  labels:
    app.kubernetes.io/name: leasehold
    app.kubernetes.io/component: core
automountServiceAccountToken: false
---
apiVersion: v1
kind: Service
metadata:
  name: leasehold-core
  namespace: leasehold
  labels:
    app.kubernetes.io/name: leasehold
    app.kubernetes.io/component: core
spec:
  selector:
    app.kubernetes.io/name: leasehold
    app.kubernetes.io/component: core
  ports:
    - name: grpc
      port: 7420
      targetPort: grpc
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: leasehold-core
  namespace: leasehold
  labels:
    app.kubernetes.io/name: leasehold
    app.kubernetes.io/component: core
spec:
  replicas: 2
  strategy:
    rollingUpdate:
      maxSurge: 1
      maxUnavailable: 0
  selector:
    matchLabels:
      app.kubernetes.io/name: leasehold
      app.kubernetes.io/component: core
  template:
    metadata:
      labels:
        app.kubernetes.io/name: leasehold
        app.kubernetes.io/component: core
      annotations:
        prometheus.io/scrape: "true"
        prometheus.io/port: "9464"
    spec:
      containers:
      - args:
        - serve
        env:
        - name: LEASEHOLD_LISTEN
          value: 0.0.0.0:7420
        - name: LEASEHOLD_ENCRYPTION_KEY_FILE
          value: /etc/leasehold/secrets/encryption-key
        - name: LEASEHOLD_DATABASE_URL
          valueFrom:
            secretKeyRef:
              key: database-url
              name: leasehold-core
        - name: LEASEHOLD_PREVIEW_URL
          valueFrom:
            secretKeyRef:
              key: preview-url
              name: leasehold-gateway
              optional: true
        - name: LEASEHOLD_CONSOLE_URL
          valueFrom:
            secretKeyRef:
              key: console-url
              name: leasehold-gateway
              optional: true
        - name: LEASEHOLD_TLS_CERT
          value: /etc/leasehold/tls/tls.crt
        - name: LEASEHOLD_TLS_KEY
          value: /etc/leasehold/tls/tls.key
        - name: LEASEHOLD_METRICS_LISTEN
          value: 0.0.0.0:9464
        - name: LEASEHOLD_LOG_FORMAT
          value: json
        image: leasehold
        lifecycle:
          preStop:
            sleep:
              seconds: 5
        livenessProbe:
          httpGet:
            path: /livez
            port: metrics
          timeoutSeconds: 5
        name: leasehold
        ports:
        - containerPort: 7420
          name: grpc
        - containerPort: 9464
          name: metrics
        readinessProbe:
          periodSeconds: 2
          tcpSocket:
            port: grpc
        resources:
          limits:
            memory: 4Gi
          requests:
            cpu: 100m
            memory: 128Mi
        securityContext:
          allowPrivilegeEscalation: false
          capabilities:
            drop:
            - ALL
          readOnlyRootFilesystem: true
        startupProbe:
          failureThreshold: 300
          httpGet:
            path: /livez
            port: metrics
          periodSeconds: 2
        volumeMounts:
        - mountPath: /etc/leasehold/tls
          name: tls
          readOnly: true
        - mountPath: /etc/leasehold/secrets
          name: secrets
          readOnly: true
        - mountPath: /tmp
          name: tmp
      enableServiceLinks: false
      securityContext:
        fsGroup: 65532
        runAsGroup: 65532
        runAsNonRoot: true
        runAsUser: 65532
        seccompProfile:
          type: RuntimeDefault
      serviceAccountName: leasehold-core
      terminationGracePeriodSeconds: 45
      topologySpreadConstraints:
      - labelSelector:
          matchLabels:
            app.kubernetes.io/component: core
            app.kubernetes.io/name: leasehold
        maxSkew: 1
        topologyKey: kubernetes.io/hostname
        whenUnsatisfiable: ScheduleAnyway
      volumes:
      - name: tls
        secret:
          defaultMode: 288
          secretName: leasehold-core-tls
      - name: secrets
        secret:
          defaultMode: 288
          secretName: leasehold-core
      - emptyDir: {}
        name: tmp
