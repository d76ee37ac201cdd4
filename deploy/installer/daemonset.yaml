# Runs `drover-agent install` on each node. What that sets up stays when the pod goes.
apiVersion: apps/v1
kind: DaemonSet
metadata:
  name: drover-installer
  namespace: drover-system
  labels:
    app.kubernetes.io/name: drover-installer
spec:
  selector:
    matchLabels:
      app.kubernetes.io/name: drover-installer
  updateStrategy:
    rollingUpdate: {maxUnavailable: 10%}
  template:
    metadata:
      labels:
        app.kubernetes.io/name: drover-installer
    spec:
      hostPID: true
      hostNetwork: true
      # It acts with the kubelet's credentials.
      automountServiceAccountToken: false
      priorityClassName: system-node-critical
      nodeSelector:
        kubernetes.io/os: linux
      affinity:
        nodeAffinity:
          requiredDuringSchedulingIgnoredDuringExecution:
            nodeSelectorTerms:
              - matchExpressions:
                  - {key: drover.dev/installer, operator: NotIn, values: ["off"]}
                  - {key: kubernetes.io/arch, operator: In, values: [amd64, arm64]}
      tolerations:
        - operator: Exists
      initContainers:
        - name: install
          image: drover.dev/drover-installer:latest
          imagePullPolicy: IfNotPresent
          args: [install, --from-pod, --reset]
          terminationMessagePolicy: FallbackToLogsOnError
          securityContext:
            privileged: true
      containers:
        - name: idle
          image: drover.dev/drover-installer:latest
          imagePullPolicy: IfNotPresent
          args: [idle]
          resources:
            requests: {cpu: 1m, memory: 16Mi}
          securityContext:
            runAsNonRoot: true
            runAsUser: 65532
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            seccompProfile: {type: RuntimeDefault}
            capabilities:
              drop: [ALL]
