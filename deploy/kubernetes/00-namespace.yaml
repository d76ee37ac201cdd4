apiVersion: v1
kind: Namespace
metadata:
  name: drover-system
  labels:
    # For the installer.
    pod-security.kubernetes.io/enforce: privileged
---
# Limits nothing. GKE admits pods of these classes only to a namespace that has a quota for them.
apiVersion: v1
kind: ResourceQuota
metadata:
  name: drover-critical-pods
  namespace: drover-system
spec:
  hard: {pods: 1M}
  scopeSelector:
    matchExpressions:
      - {scopeName: PriorityClass, operator: In, values: [system-node-critical, system-cluster-critical]}
