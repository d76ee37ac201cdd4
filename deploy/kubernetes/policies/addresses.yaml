# Every node sends an address's traffic where its KeptAddress says, whatever the namespace of that.
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata:
  name: drover-own-address
spec:
  failurePolicy: Fail
  matchConstraints:
    resourceRules:
      - apiGroups: [drover.dev]
        apiVersions: ["*"]
        operations: [CREATE, UPDATE, DELETE]
        resources: [keptaddresses]
  validations:
    - expression: >-
        request.operation == 'DELETE' ?
          !('system:nodes' in request.userInfo.groups) || request.userInfo.username == 'system:node:' + oldObject.spec.?node.orValue('') :
          request.operation == 'UPDATE' && object.spec == oldObject.spec ||
          authorizer.group('drover.dev').resource('keptaddresses').check('update').allowed()
      message: only drover-controller may write a KeptAddress, and a node may delete only those of its own pods
      reason: Forbidden
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata:
  name: drover-own-address
spec:
  policyName: drover-own-address
  validationActions: [Deny]
---
# A node's CNI would hand out a kept address in its range. Kubernetes' allocator offers another range at once. Where the
# range is fixed, the node gets it once its agent has reserved the addresses. None of this needs the controller.
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata:
  name: drover-kept-ranges
spec:
  # Otherwise no node could join once the resource was uninstalled.
  failurePolicy: Ignore
  paramKind: {apiVersion: drover.dev/v1alpha1, kind: KeptRangeSet}
  matchConstraints:
    resourceRules:
      - apiGroups: [""]
        apiVersions: [v1]
        operations: [CREATE, UPDATE]
        resources: [nodes]
  matchConditions:
    - name: gets-its-ranges
      expression: has(object.spec.podCIDRs) && (oldObject == null || !has(oldObject.spec.podCIDRs))
    - name: has-not-reserved
      expression: object.metadata.?annotations[?'drover.dev/addresses-reserved'].orValue('') != dyn(object.metadata).uid
  validations:
    - expression: >-
        !params.?ranges.orValue([]).exists(kept, object.spec.podCIDRs.exists(own, cidr(own).containsCIDR(kept) || cidr(kept).containsCIDR(own)))
      message: a moved pod keeps an address in or near that pod range, so the node can have it only once drover-agent runs there
      reason: Forbidden
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata:
  name: drover-kept-ranges
spec:
  policyName: drover-kept-ranges
  validationActions: [Deny]
  paramRef:
    name: cluster
    parameterNotFoundAction: Allow
