# Lets agents call the kubelet checkpoint API, as the Kubelet engine does.
#
# RBAC cannot narrow this to a node's own kubelet. With it, any node's credentials
# can make any kubelet checkpoint any container, which pauses that container for a
# while and writes its memory to that node's disk. The caller cannot read the archive.
# Leave this file out if no pod asks for that engine.
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: drover-kubelet-checkpoint
rules:
  - apiGroups: [""]
    resources: [nodes/checkpoint]
    verbs: [create]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: drover-kubelet-checkpoint
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: drover-kubelet-checkpoint}
subjects:
  - {apiGroup: rbac.authorization.k8s.io, kind: Group, name: "system:nodes"}
