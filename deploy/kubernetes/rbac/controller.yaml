apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: drover-controller
rules:
  - apiGroups: [drover.dev]
    resources: [podmigrations]
    verbs: [get, list, watch, patch, delete]
  - apiGroups: [drover.dev]
    resources: [podmigrations/status]
    verbs: [patch]
  - apiGroups: [drover.dev]
    resources: [migrationnodes]
    verbs: [get, list, watch]
  - apiGroups: [""]
    resources: [pods]
    verbs: [get, list, watch, create, patch, delete]
  # To open the readiness gate.
  - apiGroups: [""]
    resources: [pods/status]
    verbs: [patch]
  # Patch sets the label drover.dev/node; policies/controller.yaml allows nothing else.
  - apiGroups: [""]
    resources: [nodes]
    verbs: [get, list, watch, patch]
  # To learn whether a volume can follow its pod.
  - apiGroups: [""]
    resources: [persistentvolumeclaims, persistentvolumes]
    verbs: [get]
  # To take the old pod of a handoff out of its Services, and out of no network policy.
  - apiGroups: [""]
    resources: [services]
    verbs: [list]
  - apiGroups: [networking.k8s.io]
    resources: [networkpolicies]
    verbs: [list]
  # To learn whether a Deployment's pods may run twice.
  - apiGroups: [apps]
    resources: [replicasets, deployments]
    verbs: [get]
  # Some clusters ask for these before an owner reference may block its owner's deletion.
  - apiGroups: [apps]
    resources: [replicasets/finalizers]
    verbs: [update]
  - apiGroups: [batch]
    resources: [jobs/finalizers]
    verbs: [update]
  - apiGroups: [events.k8s.io]
    resources: [events]
    verbs: [create, patch]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: drover-controller
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: drover-controller}
subjects:
  - {kind: ServiceAccount, name: drover-controller, namespace: drover-system}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: drover-controller
  namespace: drover-system
rules:
  - apiGroups: [coordination.k8s.io]
    resources: [leases]
    verbs: [create]
  - apiGroups: [coordination.k8s.io]
    resources: [leases]
    resourceNames: [drover-controller]
    verbs: [get, update]
  - apiGroups: [""]
    resources: [events]
    verbs: [create, patch]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  name: drover-controller
  namespace: drover-system
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: drover-controller}
subjects:
  - {kind: ServiceAccount, name: drover-controller, namespace: drover-system}
