# docs/deploying.md has the Secrets that the servers need. Objects have fixed names, so a namespace holds
# one release.
image:
  repository: leasehold
  # The chart's appVersion, unless set.
  tag: null
  pullSecrets: []

# Each of the four servers takes these keys:
#
#   replicas, resources
#   env: variables of docs/configuration.md, as NAME: VALUE
#   pod: fields of its pods to add or replace, such as nodeSelector, tolerations or hostAliases
#   serviceType
#   ingress: {className, annotations}, for the core and the gateway
core:
  replicas: 2
  resources:
    requests: {cpu: 100m, memory: 128Mi}
    # Room for the default --max-data-streams, all stalled in both directions.
    limits: {memory: 4Gi}
  # The name by which callers outside the cluster reach it. Its Ingress needs one.
  host: ""
  ingress:
    enabled: false

gateway:
  enabled: false
  # Previews are at https://*.DOMAIN.
  domain: ""
  # The console is at https://CONSOLE_HOST. Use another registrable domain than the previews'.
  consoleHost: ""
  replicas: 2
  resources:
    requests: {cpu: 100m, memory: 128Mi}
    limits: {memory: 1Gi}
  ingress:
    enabled: false

kubernetesWorker:
  enabled: true
  replicas: 2
  resources:
    requests: {cpu: 100m, memory: 128Mi}
    limits: {memory: 4Gi}

daytonaWorker:
  enabled: false
  replicas: 2
  resources:
    requests: {cpu: 100m, memory: 128Mi}
    limits: {memory: 4Gi}
  env:
    LEASEHOLD_DAYTONA_API_URL: https://app.daytona.io/api

# Where the Kubernetes worker makes its pods.
sandboxes:
  namespace: leasehold-sandboxes
  createNamespace: true
  # The `hard` of a ResourceQuota, for all tenants together. Null for none.
  quota:
    pods: 200
    persistentvolumeclaims: 400
    requests.storage: 4Ti

# Has cert-manager fill the Secrets NAME-tls.
certificates:
  enabled: false
  # Such as {name: private-ca, kind: ClusterIssuer}. It must be able to sign names in the cluster.
  issuerRef: {}
  # For the gateway's wildcard, which browsers must trust. The one above, unless set.
  gatewayIssuerRef: {}

# For the Prometheus operator.
serviceMonitor:
  enabled: false
  labels: {}
