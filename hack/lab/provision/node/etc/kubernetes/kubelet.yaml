apiVersion: kubelet.config.k8s.io/v1beta1
kind: KubeletConfiguration
authentication:
  anonymous: {enabled: false}
  webhook: {enabled: true}
  x509: {clientCAFile: /etc/kubernetes/pki/ca.crt}
authorization:
  mode: Webhook
  # A right that was just granted must not stay refused for the usual 30 seconds.
  webhook: {cacheUnauthorizedTTL: 1s}
tlsCertFile: /etc/kubernetes/pki/kubelet.crt
tlsPrivateKeyFile: /etc/kubernetes/pki/kubelet.key
cgroupDriver: {{if .Chassis}}systemd{{else}}cgroupfs{{end}}
failCgroupV1: false
failSwapOn: false
featureGates:
{{- if not .Chassis}}
  # Lets the kubelet run without CAP_SYS_RESOURCE.
  KubeletInUserNamespace: true
{{- end}}
  KubeletCrashLoopBackOffMax: true
crashLoopBackOff: {maxContainerRestartPeriod: 2s}
# There is no registry to pull a collected image from.
imageGCHighThresholdPercent: 100
# The usual thresholds. The disk is the host's, so its percentages are taken of 20 GiB and a million inodes.
evictionHard: {memory.available: 100Mi, nodefs.available: 2Gi, imagefs.available: 3Gi, nodefs.inodesFree: "50000"}
clusterDNS: [{{.DNS}}]
clusterDomain: cluster.local
resolvConf: ""
staticPodPath: /etc/kubernetes/manifests
