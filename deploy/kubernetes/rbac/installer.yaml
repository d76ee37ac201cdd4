# `drover-agent install` notes here which node is restarting its containerd, so that the others wait.
apiVersion: v1
kind: ConfigMap
metadata:
  name: drover-installer-turn
  namespace: drover-system
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: drover-installer
  namespace: drover-system
rules:
  - apiGroups: [""]
    resources: [configmaps]
    resourceNames: [drover-installer-turn]
    verbs: [get, update]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  name: drover-installer
  namespace: drover-system
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: drover-installer}
subjects:
  - {apiGroup: rbac.authorization.k8s.io, kind: Group, name: "system:nodes"}
