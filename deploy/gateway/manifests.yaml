# Written by deploy/render, from deploy/chart/templates/gateway.yaml.
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: leasehold-gateway
  namespace: leasehold
  labels:
    app.kubernetes.io/name: leasehold
    app.kubernetes.io/component: gateway
spec:
  maxUnavailable: 1
  unhealthyPodEvictionPolicy: AlwaysAllow
  selector:
    matchLabels:
      app.kubernetes.io/name: leasehold
      app.kubernetes.io/component: gateway
---
apiVersion: v1
kind: ServiceAccount
metadata:
  name: leasehold-gateway
  namespace: leasehold
  labels:
    app.kubernetes.io/name: leasehold
    app.kubernetes.io/component: gateway
automountServiceAccountToken: false
---
apiVersion: v1
kind: Service
metadata:
  name: leasehold-gateway
  namespace: leasehold
  labels:
    app.kubernetes.io/name: leasehold
    app.kubernetes.io/component: gateway
spec:
  selector:
    app.kubernetes.io/name: leasehold
    app.kubernetes.io/component: gateway
  ports:
    - name: https
      port: 443
      targetPort: https
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: leasehold-gateway
  namespace: leasehold
  labels:
    app.kubernetes.io/name: leasehold
    app.kubernetes.io/component: gateway
spec:
  replicas: 2
  strategy:
    rollingUpdate:
      maxSurge: 1
      maxUnavailable: 0
  selector:
    matchLabels:
      app.kubernetes.io/name: leasehold
      app.kubernetes.io/component: gateway
  template:
    metadata:
      labels:
        app.kubernetes.io/name: leasehold
        app.kubernetes.io/component: gateway
      annotations:
        prometheus.io/scrape: "true"
        prometheus.io/port: "9464"
    spec:
      containers:
      - args:
        - gateway
        env:
        - name: LEASEHOLD_GATEWAY_LISTEN
          value: 0.0.0.0:7421
        - name: LEASEHOLD_ADDR
          value: https://leasehold-core.leasehold.svc:7420
        - name: LEASEHOLD_CA_CERT
          value: /etc/leasehold/secrets/ca.crt
        - name: LEASEHOLD_PREVIEW_URL
          valueFrom:
            secretKeyRef:
              key: preview-url
              name: leasehold-gateway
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
        - containerPort: 7421
          name: https
        - containerPort: 9464
          name: metrics
        readinessProbe:
          periodSeconds: 2
          tcpSocket:
            port: https
        resources:
          limits:
            memory: 1Gi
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
      serviceAccountName: leasehold-gateway
      terminationGracePeriodSeconds: 45
      topologySpreadConstraints:
      - labelSelector:
          matchLabels:
            app.kubernetes.io/component: gateway
            app.kubernetes.io/name: leasehold
        maxSkew: 1
        topologyKey: kubernetes.io/hostname
        whenUnsatisfiable: ScheduleAnyway
      volumes:
      - name: tls
        secret:
          defaultMode: 288
          secretName: leasehold-gateway-tls
      - name: secrets
        secret:
          defaultMode: 288
          secretName: leasehold-gateway
      - emptyDir: {}
        name: tmp
