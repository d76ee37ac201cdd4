---
apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata:
  annotations:
    controller-gen.kubebuilder.io/version: v0.23.0
  name: leadergroups.drover.dev
spec:
  group: drover.dev
  names:
    kind: LeaderGroup
    listKind: LeaderGroupList
    plural: leadergroups
    singular: leadergroup
  scope: Namespaced
  versions:
  - additionalPrinterColumns:
    - jsonPath: .status.leader.name
      name: Leader
      type: string
    - jsonPath: .status.epoch
      name: Epoch
      type: integer
    - jsonPath: .status.call.pod.name
      name: Asking
      type: string
    - jsonPath: .metadata.creationTimestamp
      name: Age
      type: date
    name: v1alpha1
    schema:
      openAPIV3Schema:
        description: |-
          LeaderGroup is the controller's record of the pods with one value of the label
          drover.dev/leader-group. The controller creates it, and deletes it a day after its last pod.
        properties:
          apiVersion:
            description: |-
              APIVersion defines the versioned schema of this representation of an object.
              Servers should convert recognized schemas to the latest internal value, and
              may reject unrecognized values.
              More info: https://git.k8s.io/community/contributors/devel/sig-architecture/api-conventions.md#resources
            type: string
          kind:
            description: |-
              Kind is a string value representing the REST resource this object represents.
              Servers may infer this from the endpoint the client submits requests to.
              Cannot be updated.
              In CamelCase.
              More info: https://git.k8s.io/community/contributors/devel/sig-architecture/api-conventions.md#types-kinds
            type: string
          metadata:
            type: object
          status:
            description: LeaderGroupStatus is stored before any pod is labelled or
              called.
            properties:
              call:
                description: Call is the one call to lead or to step down that is
                  under way.
                properties:
                  deadline:
                    format: date-time
                    type: string
                  members:
                    items:
                      description: RolePeer is a member, as another is told of it.
                      properties:
                        ip:
                          type: string
                        name:
                          type: string
                      required:
                      - ip
                      - name
                      type: object
                    type: array
                    x-kubernetes-list-type: atomic
                  pod:
                    description: Member is a pod of a group.
                    properties:
                      name:
                        type: string
                      uid:
                        description: UID is the pod's.
                        type: string
                    required:
                    - name
                    - uid
                    type: object
                required:
                - deadline
                - pod
                type: object
              deposed:
                description: Deposed names the members whose claim to lead counts
                  for nothing until they have withdrawn it.
                items:
                  type: string
                type: array
                x-kubernetes-list-type: atomic
              epoch:
                description: Epoch rises with each call to lead or to step down, and
                  each leader that took the role itself.
                format: int64
                type: integer
              former:
                description: Former names the last leader, while there is none.
                type: string
              group:
                description: Group is the label's value.
                type: string
              leader:
                description: Member is a pod of a group.
                properties:
                  name:
                    type: string
                  uid:
                    description: UID is the pod's.
                    type: string
                required:
                - name
                - uid
                type: object
              passed:
                description: Passed names the members that were asked in this round,
                  and did not take the role.
                items:
                  type: string
                type: array
                x-kubernetes-list-type: atomic
              rivals:
                description: Rivals names the members that claim to lead beside the
                  leader.
                items:
                  type: string
                type: array
                x-kubernetes-list-type: atomic
              since:
                description: Since is when the leader began to fail, when the last
                  member declined, or when the group was found or left empty.
                format: date-time
                type: string
              switchover:
                description: Switchover is the latest that a PodMigration asked for.
                properties:
                  from:
                    description: From is the leader that is to step down.
                    properties:
                      name:
                        type: string
                      uid:
                        description: UID is the pod's.
                        type: string
                    required:
                    - name
                    - uid
                    type: object
                  message:
                    type: string
                  migration:
                    description: Migration is the UID of the PodMigration that asked
                      for it.
                    type: string
                  phase:
                    description: Phase is Pending, Succeeded or Failed.
                    type: string
                required:
                - from
                - migration
                - phase
                type: object
            required:
            - group
            type: object
        type: object
    served: true
    storage: true
    subresources: {}
