apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata:
  name: drover-may-evict
spec:
  failurePolicy: Fail
  matchConstraints:
    resourceRules:
      - apiGroups: [drover.dev]
        apiVersions: ["*"]
        operations: [CREATE]
        resources: [podmigrations]
  validations:
    # A node asks for the handoff of a pod that is being deleted, which disrupts nothing.
    - expression: >-
        'system:nodes' in request.userInfo.groups && object.spec.?afterDeletion.orValue(false) ||
        authorizer.group('').resource('pods').subresource('eviction')
          .namespace(request.namespace).name(object.spec.podName).check('create').allowed()
      message: only someone who may evict a pod (create pods/eviction) may migrate it
      reason: Forbidden
    - expression: >-
        !has(object.spec.fromSnapshot) || authorizer.group('').resource('pods').namespace(request.namespace).check('create').allowed()
      message: only someone who may create pods may restore a snapshot
      reason: Forbidden
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata:
  name: drover-may-evict
spec:
  policyName: drover-may-evict
  validationActions: [Deny]
---
# For a while a PodMigration owns the only live copy of a pod. Foreground deletion
# would have that copy collected, and orphaning would let a ReplicaSet adopt it as
# one too many. A finalizer can ask for either, as well as the delete options.
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata:
  name: drover-background-deletion
spec:
  failurePolicy: Fail
  matchConstraints:
    resourceRules:
      - apiGroups: [drover.dev]
        apiVersions: ["*"]
        operations: [CREATE, UPDATE, DELETE]
        resources: [podmigrations]
  variables:
    - name: migration
      expression: "request.operation == 'DELETE' ? oldObject : object"
    - name: finished
      expression: variables.migration.?status.?phase.orValue('') in ['Succeeded', 'Failed']
    - name: byOptions
      expression: >-
        request.operation == 'DELETE' &&
        (dyn(request).?options.?propagationPolicy.orValue('') in ['Foreground', 'Orphan'] ||
          dyn(request).?options.?orphanDependents.orValue(false))
    - name: byFinalizer
      expression: >-
        request.operation != 'DELETE' &&
        variables.migration.metadata.?finalizers.orValue([]).exists(name, name in ['foregroundDeletion', 'orphan'])
  validations:
    - expression: variables.finished || !(variables.byOptions || variables.byFinalizer)
      message: an unfinished PodMigration may own the only live copy of its pod; delete it with --cascade=background
      reason: Forbidden
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata:
  name: drover-background-deletion
spec:
  policyName: drover-background-deletion
  validationActions: [Deny]
