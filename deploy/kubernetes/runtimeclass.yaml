apiVersion: node.k8s.io/v1
kind: RuntimeClass
metadata:
  name: drover
handler: drover
scheduling:
  nodeSelector:
    drover.dev/runtime: "true"
