# Enforces status.reservation of each unfinished PodMigration. It runs inside the API server,
# so no pod starts cold in a moving one's place even while the controller is down.
# It also keeps a suspended pod off a node until the controller has taken it back from its owner.
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata:
  name: drover-reservation
spec:
  # Otherwise no pod could be created once the resource was uninstalled. The controller tests each reservation.
  failurePolicy: Ignore
  paramKind: {apiVersion: drover.dev/v1alpha1, kind: PodMigration}
  matchConstraints:
    resourceRules:
      - apiGroups: [""]
        apiVersions: [v1]
        operations: [CREATE]
        resources: [pods, pods/binding]
  variables:
    - name: reservation
      expression: params.?status.?reservation.orValue({})
    - name: owners
      expression: object.metadata.?ownerReferences.orValue([])
    - name: takesThePlace
      expression: >-
        has(variables.reservation.podName) && variables.reservation.podName == object.metadata.name ||
        has(variables.reservation.ownerUID) && variables.owners.exists(owner, owner.uid == variables.reservation.ownerUID)
    - name: isTheReplacement
      expression: >-
        variables.owners.exists(owner, owner.uid == params.metadata.uid && owner.kind == 'PodMigration' && owner.apiVersion.startsWith('drover.dev/'))
    - name: hasLapsed
      expression: >-
        has(variables.reservation.until) && timestamp(string(dyn(object.metadata).creationTimestamp)) >= timestamp(string(variables.reservation.until))
    - name: binds
      expression: request.kind.kind == 'Binding'
    - name: isSuspended
      expression: >-
        params.?status.?phase.orValue('') == 'Suspended' && params.status.?targetPod.orValue('') == object.metadata.name &&
        params.status.?ledger.?storing.?holdsBinding.orValue(false)
  validations:
    - expression: "!variables.binds || !variables.isSuspended"
      messageExpression: "'PodMigration ' + params.metadata.name + ' is about to resume the pod'"
      reason: Forbidden
    - expression: "variables.binds || !variables.takesThePlace || variables.isTheReplacement || variables.hasLapsed"
      messageExpression: "'PodMigration ' + params.metadata.name + ' is moving the pod that this one would replace'"
      reason: Forbidden
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata:
  name: drover-reservation
spec:
  policyName: drover-reservation
  validationActions: [Deny]
  paramRef:
    selector:
      matchLabels: {drover.dev/unfinished: "true"}
    parameterNotFoundAction: Allow
---
# A controller that meets a reservation warns of it at each try, although all is well.
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata:
  name: drover-quiet-reservation
spec:
  failurePolicy: Ignore
  matchConstraints:
    resourceRules:
      - apiGroups: ["", events.k8s.io]
        apiVersions: [v1]
        operations: [CREATE]
        resources: [events]
  matchConditions:
    - name: failed
      expression: object.?reason.orValue('') in ['FailedCreate', 'FailedScheduling']
  validations:
    - expression: >-
        !(object.?message.orValue('') + object.?note.orValue('')).contains("'drover-reservation'")
      message: the pod's place is only reserved while it moves
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata:
  name: drover-quiet-reservation
spec:
  policyName: drover-quiet-reservation
  validationActions: [Deny]
