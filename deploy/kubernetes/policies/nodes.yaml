# Peers trust the key in a MigrationNode, so a node may write only its own.
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata:
  name: drover-own-migrationnode
spec:
  failurePolicy: Fail
  matchConstraints:
    resourceRules:
      - apiGroups: [drover.dev]
        apiVersions: ["*"]
        operations: [CREATE, UPDATE, DELETE]
        resources: [migrationnodes, migrationnodes/status]
  matchConditions:
    - name: by-a-node
      expression: "'system:nodes' in request.userInfo.groups"
  validations:
    - expression: >-
        request.userInfo.username == 'system:node:' + (object == null ? oldObject : object).metadata.name
      message: a node may write only its own MigrationNode
      reason: Forbidden
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata:
  name: drover-own-migrationnode
spec:
  policyName: drover-own-migrationnode
  validationActions: [Deny]
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata:
  name: drover-own-report
spec:
  failurePolicy: Fail
  matchConstraints:
    resourceRules:
      - apiGroups: [drover.dev]
        apiVersions: ["*"]
        operations: [UPDATE]
        resources: [podmigrations/status]
  matchConditions:
    - name: by-a-node
      expression: "'system:nodes' in request.userInfo.groups"
  variables:
    - name: before
      expression: "has(oldObject.status) ? dyn(oldObject.status) : dyn({})"
    - name: after
      expression: "has(object.status) ? dyn(object.status) : dyn({})"
    - name: writable
      expression: >-
        ['source', 'target'].filter(side, (side + 'Node') in variables.before &&
          request.userInfo.username == 'system:node:' + variables.before[side + 'Node'])
  validations:
    - expression: >-
        variables.before.all(field, field in variables.writable || field in variables.after) &&
        variables.after.all(field, field in variables.writable ||
          (field in variables.before && variables.after[field] == variables.before[field]))
      message: a node may change only status.source where it is the source node, or status.target where it is the target node
      reason: Forbidden
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata:
  name: drover-own-report
spec:
  policyName: drover-own-report
  validationActions: [Deny]
