apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: drover-controller
rules:
  - apiGroups: [drover.dev]
    resources: [podmigrations, podsnapshots]
    verbs: [get, list, watch, create, patch, delete]
  - apiGroups: [drover.dev]
    resources: [podmigrations/status]
    verbs: [patch]
  - apiGroups: [drover.dev]
    resources: [nodedrains]
    verbs: [get, list, watch, patch, delete]
  - apiGroups: [drover.dev]
    resources: [nodedrains/status]
    verbs: [update]
  - apiGroups: [drover.dev]
    resources: [leadergroups, keptaddresses]
    verbs: [get, list, watch, create, update, delete]
  - apiGroups: [drover.dev]
    resources: [keptrangesets]
    verbs: [list, watch, create, update]
  - apiGroups: [drover.dev]
    resources: [migrationnodes, migrationpolicies]
    verbs: [get, list, watch]
  - apiGroups: [""]
    resources: [pods]
    verbs: [get, list, watch, create, patch, delete]
  # To open the readiness gate, and to ask again for a resize that was pending.
  - apiGroups: [""]
    resources: [pods/status, pods/resize]
    verbs: [patch]
  - apiGroups: [""]
    resources: [pods/eviction]
    verbs: [create]
  # To answer EvictionRequests.
  - apiGroups: [lifecycle.k8s.io]
    resources: [evictions]
    verbs: [list, watch]
  - apiGroups: [lifecycle.k8s.io]
    resources: [evictions/status]
    verbs: [update]
  # To drain the pods that use a device class.
  - apiGroups: [resource.k8s.io]
    resources: [resourceclaims]
    verbs: [get]
  - apiGroups: [policy]
    resources: [poddisruptionbudgets]
    verbs: [list, watch]
  # For a label, a cordon, a taint and a condition; policies/controller.yaml allows nothing else.
  - apiGroups: [""]
    resources: [nodes/status]
    verbs: [patch]
  - apiGroups: [""]
    resources: [nodes]
    verbs: [get, list, watch, patch]
  # To learn whether a volume can follow its pod.
  - apiGroups: [""]
    resources: [persistentvolumeclaims, persistentvolumes]
    verbs: [get]
  - apiGroups: [storage.k8s.io]
    resources: [csinodes, volumeattachments]
    verbs: [list, watch]
  # To take the old pod of a handoff out of its Services, and out of no network policy.
  - apiGroups: [""]
    resources: [services]
    verbs: [list]
  - apiGroups: [networking.k8s.io]
    resources: [networkpolicies]
    verbs: [list]
  # To stand in for a pod in its Services and in DNS while it runs nowhere.
  - apiGroups: [discovery.k8s.io]
    resources: [endpointslices]
    verbs: [list, create]
  # To learn whether a Deployment's pods may run twice, and whether a StatefulSet is rolling.
  - apiGroups: [apps]
    resources: [replicasets, deployments, statefulsets]
    verbs: [get]
  # To tell a spare pod from one that a scale-up has made.
  - apiGroups: [batch]
    resources: [jobs]
    verbs: [get]
  # To keep a pod's spec between its deletion and its replacement.
  - apiGroups: [apps]
    resources: [controllerrevisions]
    verbs: [get, create, delete]
  - apiGroups: [admissionregistration.k8s.io]
    resources: [validatingwebhookconfigurations, mutatingwebhookconfigurations]
    resourceNames: [drover]
    verbs: [get, patch]
  # Some clusters ask for these before an owner reference may block its owner's deletion.
  - apiGroups: [apps]
    resources: [replicasets/finalizers, statefulsets/finalizers]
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
    resources: [secrets]
    verbs: [create]
  - apiGroups: [""]
    resources: [secrets]
    resourceNames: [drover-webhook]
    verbs: [get, update]
  - apiGroups: [""]
    resources: [secrets]
    resourceNames: [drover-snapshot-key]
    verbs: [get]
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
