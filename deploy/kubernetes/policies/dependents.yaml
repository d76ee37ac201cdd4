# RBAC cannot grant the right to change one owner, so this narrows the controller's patch on a pod's dependents.
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata:
  name: drover-owner-only
spec:
  failurePolicy: Fail
  matchConstraints:
    resourceRules:
      - apiGroups: ["*"]
        apiVersions: ["*"]
        operations: [UPDATE]
        resources: ["*"]
        scope: Namespaced
    excludeResourceRules:
      - {apiGroups: [drover.dev, events.k8s.io], apiVersions: ["*"], operations: [UPDATE], resources: ["*"]}
      - {apiGroups: [""], apiVersions: [v1], operations: [UPDATE], resources: [pods, events]}
  matchConditions:
    - name: by-the-controller
      expression: request.userInfo.username == 'system:serviceaccount:drover-system:drover-controller'
    - name: not-its-own
      expression: request.namespace != 'drover-system' || !(request.name in ['drover-controller', 'drover-webhook'])
  variables:
    # Each is a map before and after, and the keys of it that may change.
    - name: maps
      expression: >-
        [[dyn(oldObject), dyn(object), dyn(['metadata'])],
         [dyn(oldObject.metadata), dyn(object.metadata), dyn(['ownerReferences', 'managedFields', 'resourceVersion', 'generation'])]]
    - name: before
      expression: oldObject.metadata.?ownerReferences.orValue([])
    - name: after
      expression: object.metadata.?ownerReferences.orValue([])
  validations:
    - expression: >-
        variables.maps.all(m, m[0].all(key, key in m[2] || key in m[1]) && m[1].all(key, key in m[2] || key in m[0] && m[0][key] == m[1][key])) &&
        size(variables.before) == size(variables.after) &&
        variables.before.all(owner, owner.kind in ['Pod', 'PodMigration'] || owner in variables.after) &&
        variables.after.all(owner, owner.kind in ['Pod', 'PodMigration'] || owner in variables.before)
      message: drover-controller may only give what a pod owns to that pod's replacement
      reason: Forbidden
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata:
  name: drover-owner-only
spec:
  policyName: drover-owner-only
  validationActions: [Deny]
