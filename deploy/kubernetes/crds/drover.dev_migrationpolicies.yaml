---
apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata:
  annotations:
    controller-gen.kubebuilder.io/version: v0.23.0
  name: migrationpolicies.drover.dev
spec:
  group: drover.dev
  names:
    kind: MigrationPolicy
    listKind: MigrationPolicyList
    plural: migrationpolicies
    shortNames:
    - mpol
    singular: migrationpolicy
  scope: Namespaced
  versions:
  - additionalPrinterColumns:
    - jsonPath: .spec.strategy
      name: Strategy
      type: string
    - jsonPath: .spec.maxPause
      name: Max-Pause
      type: string
    - jsonPath: .spec.onEviction
      name: On-Eviction
      type: string
    - jsonPath: .spec.standby
      name: Standby
      type: string
    - jsonPath: .metadata.creationTimestamp
      name: Age
      type: date
    name: v1alpha1
    schema:
      openAPIV3Schema:
        description: |-
          MigrationPolicy gives defaults to every move of the pods that it selects. A pod's own labels and annotations win over
          it, and so do the fields of a PodMigration. Of several that select a pod only the oldest counts, and then the first by name.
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
          spec:
            description: MigrationPolicySpec says which pods move how.
            properties:
              allow:
                description: Allow stands for the annotation drover.dev/allow.
                items:
                  description: Word is one of them.
                  enum:
                  - unknown-owner
                  - host-port
                  - lost-events
                  - read-events
                  - file-identity
                  - start-time
                  - peer-credentials
                  - ipc-creator
                  - other-runtime
                  - new-address
                  - lost-dependents
                  - volume-ahead
                  type: string
                maxItems: 32
                type: array
                x-kubernetes-list-type: set
              allowSlowdown:
                description: |-
                  AllowSlowdown lets Drover lower the CPU limit of a pod that writes too
                  fast for MaxPause, until it is frozen or the attempt ends.
                type: boolean
              connections:
                description: |-
                  Connections is Keep (carry every connection that can be, and reset the
                  others) or Reset. It applies to a live move, and the default is Keep.
                enum:
                - Keep
                - Reset
                type: string
              evictionTimeout:
                description: EvictionTimeout stands for the annotation drover.dev/eviction-timeout.
                maxLength: 32
                type: string
                x-kubernetes-validations:
                - message: must be a duration from 1s to 24h
                  rule: duration(self) >= duration('1s') && duration(self) <= duration('24h')
              maxPause:
                description: |-
                  MaxPause is the longest pause to accept in a live move, such as 500ms. A
                  pod whose pause is predicted to be longer is not frozen, except to get its name back.
                maxLength: 32
                type: string
                x-kubernetes-validations:
                - message: must be a positive duration, such as 500ms
                  rule: duration(self) > duration('0s')
              onEviction:
                description: 'OnEviction stands for the label drover.dev/on-eviction:
                  migrate, handoff, block or evict.'
                enum:
                - migrate
                - handoff
                - block
                - evict
                type: string
              selector:
                description: Selector picks pods of the policy's namespace. An empty
                  one picks all.
                properties:
                  matchExpressions:
                    description: matchExpressions is a list of label selector requirements.
                      The requirements are ANDed.
                    items:
                      description: |-
                        A label selector requirement is a selector that contains values, a key, and an operator that
                        relates the key and values.
                      properties:
                        key:
                          description: key is the label key that the selector applies
                            to.
                          type: string
                        operator:
                          description: |-
                            operator represents a key's relationship to a set of values.
                            Valid operators are In, NotIn, Exists and DoesNotExist.
                          type: string
                        values:
                          description: |-
                            values is an array of string values. If the operator is In or NotIn,
                            the values array must be non-empty. If the operator is Exists or DoesNotExist,
                            the values array must be empty. This array is replaced during a strategic
                            merge patch.
                          items:
                            type: string
                          type: array
                          x-kubernetes-list-type: atomic
                      required:
                      - key
                      - operator
                      type: object
                    type: array
                    x-kubernetes-list-type: atomic
                  matchLabels:
                    additionalProperties:
                      type: string
                    description: |-
                      matchLabels is a map of {key,value} pairs. A single {key,value} in the matchLabels
                      map is equivalent to an element of matchExpressions, whose key field is "key", the
                      operator is "In", and the values array contains only "value". The requirements are ANDed.
                    type: object
                type: object
                x-kubernetes-map-type: atomic
              standby:
                description: Standby stands for the annotation drover.dev/standby.
                maxLength: 32
                type: string
                x-kubernetes-validations:
                - message: must be warm, none, or a period from 2s to 1h
                  rule: self in ['warm', 'none'] || self.matches('^([0-9.]+(ms|s|m|h))+$')
                    && duration(self) >= duration('2s') && duration(self) <= duration('1h')
              strategy:
                description: Strategy is Auto (live, else a handoff if the pod is
                  safe to restart), Live (live or fail) or Handoff. The default is
                  Auto.
                enum:
                - Auto
                - Live
                - Handoff
                type: string
              verifyMemory:
                description: |-
                  VerifyMemory compares every page inside the pause, and fails the attempt if
                  the kernel's tracking has missed a write. The pause then grows with the pod.
                type: boolean
            required:
            - selector
            type: object
        required:
        - spec
        type: object
    served: true
    storage: true
    subresources: {}
