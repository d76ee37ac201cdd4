apiVersion: v1
kind: ServiceAccount
metadata:
  name: drover-controller
  namespace: drover-system
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: drover-controller
  namespace: drover-system
  labels:
    app.kubernetes.io/name: drover-controller
spec:
  replicas: 1
  selector:
    matchLabels:
      app.kubernetes.io/name: drover-controller
  template:
    metadata:
      labels:
        app.kubernetes.io/name: drover-controller
        # A drain of its own node must not take the webhook away before another replica serves.
        drover.dev/on-eviction: handoff
    spec:
      serviceAccountName: drover-controller
      priorityClassName: system-cluster-critical
      nodeSelector:
        kubernetes.io/os: linux
      securityContext:
        runAsNonRoot: true
        runAsUser: 65532
        runAsGroup: 65532
        seccompProfile:
          type: RuntimeDefault
      containers:
        - name: controller
          image: drover.dev/drover-controller:latest
          imagePullPolicy: IfNotPresent
          command: [/drover-controller]
          ports:
            - {name: metrics, containerPort: 8080}
            - {name: webhook, containerPort: 9443}
            - {name: health, containerPort: 8081}
          livenessProbe:
            httpGet: {path: /healthz, port: health}
            timeoutSeconds: 5
          readinessProbe:
            httpGet: {path: /readyz, port: health}
            periodSeconds: 2
            timeoutSeconds: 5
          resources:
            requests: {cpu: 50m, memory: 64Mi}
            limits: {memory: 512Mi}
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities:
              drop: [ALL]
