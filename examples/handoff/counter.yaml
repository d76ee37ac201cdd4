# The image holds this folder's program, built with CGO_ENABLED=0, as /handoff.
apiVersion: apps/v1
kind: Deployment
metadata:
  name: counter
spec:
  replicas: 1
  selector:
    matchLabels:
      app: counter
  template:
    metadata:
      labels:
        app: counter
      annotations:
        drover.dev/handoff: 8081/handoff
    spec:
      automountServiceAccountToken: false
      containers:
        - name: counter
          image: drover.dev/example-handoff:latest
          imagePullPolicy: IfNotPresent
          command: [/handoff]
          args: [--handover-delay=0s]
          ports:
            - {name: clients, containerPort: 8080}
            - {name: peers, containerPort: 8081}
          # For a node whose proxy is slow to drop this pod.
          lifecycle:
            preStop:
              sleep: {seconds: 5}
          readinessProbe:
            httpGet: {path: /ready, port: clients}
            periodSeconds: 1
            timeoutSeconds: 3
---
apiVersion: v1
kind: Service
metadata:
  name: counter
spec:
  selector:
    app: counter
  ports:
    - {port: 80, targetPort: clients}
