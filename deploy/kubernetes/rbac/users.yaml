apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: drover-view
  labels:
    rbac.authorization.k8s.io/aggregate-to-view: "true"
rules:
  - apiGroups: [drover.dev]
    resources: [podmigrations, migrationpolicies, podsnapshots, leadergroups, keptaddresses]
    verbs: [get, list, watch]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: drover-edit
  labels:
    rbac.authorization.k8s.io/aggregate-to-edit: "true"
rules:
  - apiGroups: [drover.dev]
    resources: [podmigrations, migrationpolicies]
    verbs: [get, list, watch, create, update, patch, delete, deletecollection]
  - apiGroups: [drover.dev]
    resources: [podsnapshots]
    verbs: [get, list, watch, delete, deletecollection]
