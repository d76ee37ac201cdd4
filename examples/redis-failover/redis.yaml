# The image holds redis-server, and this folder's program, built with CGO_ENABLED=0, as /redis-failover.
apiVersion: apps/v1
kind: StatefulSet
metadata:
  name: redis
spec:
  replicas: 3
  # No member is ready before one of them leads.
  podManagementPolicy: Parallel
  selector:
    matchLabels:
      app: redis
  template:
    metadata:
      labels:
        app: redis
        drover.dev/leader-group: redis
      annotations:
        drover.dev/condition-probe: 8080/conditions
        drover.dev/condition-probe-period: 500ms
        drover.dev/promote: 8080/promote
        drover.dev/demote: 8080/demote
        drover.dev/failover-after: 5s
    spec:
      automountServiceAccountToken: false
      affinity:
        podAntiAffinity:
          preferredDuringSchedulingIgnoredDuringExecution:
            - weight: 100
              podAffinityTerm:
                topologyKey: kubernetes.io/hostname
                labelSelector:
                  matchLabels:
                    app: redis
      containers:
        - name: redis
          image: drover.dev/example-redis-failover:latest
          imagePullPolicy: IfNotPresent
          # It starts as a replica of nothing. A primary that restarted empty would wipe its replicas.
          command: [redis-server, --replicaof, 127.0.0.1, "1", --save, "", --protected-mode, "no", --repl-diskless-sync-delay, "0"]
          ports:
            - {name: redis, containerPort: 6379}
        - name: role
          image: drover.dev/example-redis-failover:latest
          imagePullPolicy: IfNotPresent
          command: [/redis-failover]
          readinessProbe:
            httpGet: {path: /ready, port: 8080}
            periodSeconds: 1
---
apiVersion: v1
kind: Service
metadata:
  name: redis
spec:
  selector:
    drover.dev/leader-group: redis
    drover.dev/leader: "true"
  ports:
    - {name: redis, port: 6379, targetPort: redis}
