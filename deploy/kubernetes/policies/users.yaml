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
    # A node asks for the handoff of a pod that is being deleted, which disrupts nothing, and for the
    # standby of a pod, which the controller refuses unless the pod asks for it.
    - expression: >-
        'system:nodes' in request.userInfo.groups && (object.spec.?afterDeletion.orValue(false) || has(object.spec.standby)) ||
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
# A PodSnapshot likewise owns the spec of a suspended pod.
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
        resources: [podmigrations, podsnapshots]
  variables:
    - name: owner
      expression: "dyn(request.operation == 'DELETE' ? oldObject : object)"
    - name: finished
      expression: variables.owner.?status.?phase.orValue('') in ['Succeeded', 'Failed']
    - name: byOptions
      expression: >-
        request.operation == 'DELETE' &&
        (dyn(request).?options.?propagationPolicy.orValue('') in ['Foreground', 'Orphan'] ||
          dyn(request).?options.?orphanDependents.orValue(false))
    - name: byFinalizer
      expression: >-
        request.operation != 'DELETE' &&
        variables.owner.metadata.?finalizers.orValue([]).exists(name, name in ['foregroundDeletion', 'orphan'])
  validations:
    - expression: variables.finished || !(variables.byOptions || variables.byFinalizer)
      messageExpression: >-
        (request.kind.kind == 'PodSnapshot' ? 'a PodSnapshot owns the spec that a resume needs' : 'an unfinished PodMigration may own the only live copy of its pod') +
        '; delete it with --cascade=background'
      reason: Forbidden
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata:
  name: drover-background-deletion
spec:
  policyName: drover-background-deletion
  validationActions: [Deny]
---
# A malformed selector would pick no pod, and say nothing. A CRD's own rules cannot look into lists without a bound.
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata:
  name: drover-policy-selector
spec:
  failurePolicy: Fail
  matchConstraints:
    resourceRules:
      - apiGroups: [drover.dev]
        apiVersions: ["*"]
        operations: [CREATE, UPDATE]
        resources: [migrationpolicies]
  variables:
    - name: labels
      expression: object.spec.selector.?matchLabels.orValue({})
    - name: expressions
      expression: object.spec.selector.?matchExpressions.orValue([])
  validations:
    - expression: >-
        variables.expressions.all(e, e.operator in ['In', 'NotIn'] ? size(e.?values.orValue([])) > 0 :
          e.operator in ['Exists', 'DoesNotExist'] && size(e.?values.orValue([])) == 0)
      message: an operator in spec.selector is In or NotIn with values, or Exists or DoesNotExist without
    - expression: >-
        variables.labels.all(key, !format.qualifiedName().validate(key).hasValue() && !format.labelValue().validate(variables.labels[key]).hasValue()) &&
        variables.expressions.all(e, !format.qualifiedName().validate(e.key).hasValue() && e.?values.orValue([]).all(value, !format.labelValue().validate(value).hasValue()))
      message: spec.selector has a key or a value that no label can have
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata:
  name: drover-policy-selector
spec:
  policyName: drover-policy-selector
  validationActions: [Deny]
