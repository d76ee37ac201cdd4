# What the controller needs to give a pod's dependents to its replacement. To add a kind, make
# a ClusterRole with the label below that allows patch on it.
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: drover-dependents
aggregationRule:
  clusterRoleSelectors:
    - matchLabels: {drover.dev/aggregate-to-dependents: "true"}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: drover-usual-dependents
  labels:
    drover.dev/aggregate-to-dependents: "true"
rules:
  # Only a list finds a dependent. The controller asks for metadata, but RBAC has no such verb.
  - apiGroups: ["*"]
    resources: ["*"]
    verbs: [list]
  # policies/dependents.yaml allows no change but that of the owner.
  - apiGroups: [""]
    resources: [configmaps, secrets, services, endpoints, serviceaccounts, persistentvolumeclaims]
    verbs: [patch]
  - apiGroups: [apps]
    resources: [deployments, replicasets, statefulsets, daemonsets]
    verbs: [patch]
  - apiGroups: [batch]
    resources: [jobs, cronjobs]
    verbs: [patch]
  - apiGroups: [coordination.k8s.io]
    resources: [leases]
    verbs: [patch]
  - apiGroups: [networking.k8s.io]
    resources: [ingresses, networkpolicies]
    verbs: [patch]
  - apiGroups: [discovery.k8s.io]
    resources: [endpointslices]
    verbs: [patch]
  - apiGroups: [policy]
    resources: [poddisruptionbudgets]
    verbs: [patch]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: drover-dependents
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: drover-dependents}
subjects:
  - {kind: ServiceAccount, name: drover-controller, namespace: drover-system}
