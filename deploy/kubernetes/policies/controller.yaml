# RBAC cannot grant the right to set one label, a cordon, one taint or one condition, so this narrows the controller's patch on Nodes.
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata:
  name: drover-node-label-only
spec:
  failurePolicy: Fail
  matchConstraints:
    resourceRules:
      - apiGroups: [""]
        apiVersions: [v1]
        operations: [UPDATE]
        resources: [nodes, nodes/status]
  matchConditions:
    - name: by-the-controller
      expression: request.userInfo.username == 'system:serviceaccount:drover-system:drover-controller'
  variables:
    # Each is a map before and after, and the keys of it that may change.
    - name: maps
      expression: >-
        [[dyn(oldObject.metadata.?labels.orValue({})), dyn(object.metadata.?labels.orValue({})), dyn(['drover.dev/node'])],
         [dyn(oldObject.metadata.?annotations.orValue({})), dyn(object.metadata.?annotations.orValue({})), dyn(['drover.dev/cordoned'])],
         [dyn(oldObject.spec), dyn(object.spec), dyn(['unschedulable', 'taints'])],
         [dyn(oldObject.status), dyn(object.status), dyn(['conditions'])]]
  validations:
    - expression: >-
        object.metadata.?finalizers == oldObject.metadata.?finalizers &&
        object.metadata.?ownerReferences == oldObject.metadata.?ownerReferences &&
        object.status.?conditions.orValue([]).filter(c, c.type != 'Drained') == oldObject.status.?conditions.orValue([]).filter(c, c.type != 'Drained') &&
        (object.spec.?taints == oldObject.spec.?taints ||
          object.spec.?taints.orValue([]) == oldObject.spec.?taints.orValue([]).filter(t, t.key != 'drover.dev/not-ready')) &&
        variables.maps.all(m, m[0].all(key, key in m[2] || key in m[1]) && m[1].all(key, key in m[2] || key in m[0] && m[0][key] == m[1][key]))
      message: drover-controller may change only the label drover.dev/node of a Node, its cordon and its condition Drained, and remove the taint drover.dev/not-ready
      reason: Forbidden
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata:
  name: drover-node-label-only
spec:
  policyName: drover-node-label-only
  validationActions: [Deny]
