# The images are REGISTRY/drover-controller:TAG and REGISTRY/drover-installer:TAG.
registry: drover.dev
# Empty means the chart's version.
tag: ""
# Secrets in drover-system, as in [{name: my-secret}].
imagePullSecrets: []

controller:
  # Flags, as in {max-migrations: 50}.
  settings: {}
  # Each of these, if set, takes the place of what the Deployment has.
  replicas: null
  resources: {}
  nodeSelector: {}
  tolerations: []
  podAnnotations: {}

installer:
  # Turn it off if the nodes get the Debian package or the tarball.
  enabled: true
  # Flags of the agent and of `drover-agent install`, as in {bandwidth: 200Mi}.
  settings: {}
  nodeSelector: {}
  tolerations: []
  podAnnotations: {}

# Where snapshots and suspended pods are kept.
store:
  # file:///PATH, s3://BUCKET, gs://BUCKET or azblob://CONTAINER. Empty means that there is no store.
  url: ""
  # A Secret in drover-system whose keys become the controller's variables, such as AWS_ACCESS_KEY_ID.
  secret: ""
  # For a folder, the volume that the nodes have mounted at PATH, as in {nfs: {server: files, path: /drover}}.
  volume: {}

# Lets any node call any kubelet's checkpoint API. Only the Kubelet engine needs that.
kubeletCheckpoint: true

metrics:
  # Makes the Service drover-metrics, for the controller's metrics.
  service: false
  # Makes that Service, and a ServiceMonitor for the Prometheus Operator.
  serviceMonitor: false
  # Labels of both, such as the one by which your Prometheus selects ServiceMonitors.
  labels: {}
