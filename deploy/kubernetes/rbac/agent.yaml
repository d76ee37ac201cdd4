# An agent acts as its node. policies/nodes.yaml narrows these writes to the node's own, and
# policies/users.yaml lets it create only the handoff of a deleted pod, and a standby.
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: drover-agent
rules:
  - apiGroups: [drover.dev]
    resources: [podmigrations]
    verbs: [get, list, watch, create]
  - apiGroups: [drover.dev]
    resources: [podmigrations/status]
    verbs: [patch]
  - apiGroups: [drover.dev]
    resources: [migrationnodes]
    verbs: [get, list, watch, create, update, delete]
  - apiGroups: [drover.dev]
    resources: [keptaddresses]
    verbs: [list, watch, delete]
  - apiGroups: [drover.dev]
    resources: [migrationpolicies]
    verbs: [list, watch]
  # To find the other end of a connection through a Service that is translated in eBPF.
  - apiGroups: [discovery.k8s.io]
    resources: [endpointslices]
    verbs: [list]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: drover-agent
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: drover-agent}
subjects:
  - {apiGroup: rbac.authorization.k8s.io, kind: Group, name: "system:nodes"}
