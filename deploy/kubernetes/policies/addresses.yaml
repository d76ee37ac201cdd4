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
