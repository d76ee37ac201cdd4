---
apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata:
  annotations:
    controller-gen.kubebuilder.io/version: v0.23.0
  name: nodedrains.drover.dev
spec:
  group: drover.dev
  names:
    kind: NodeDrain
    listKind: NodeDrainList
    plural: nodedrains
    shortNames:
    - nd
    singular: nodedrain
  scope: Cluster
  versions:
  - additionalPrinterColumns:
    - jsonPath: .spec.nodeName
      name: Node
      type: string
    - jsonPath: .status.phase
      name: Phase
      type: string
    - jsonPath: .status.remaining
      name: Remaining
      type: integer
    - jsonPath: .status.reason
      name: Reason
      type: string
    - jsonPath: .metadata.creationTimestamp
      name: Age
      type: date
    - jsonPath: .status.message
      name: Message
      priority: 1
      type: string
    name: v1alpha1
    schema:
      openAPIV3Schema:
        description: |-
          NodeDrain empties a node by moving its pods. Deleting it cancels it, and undoes its cordon. The annotation
          drover.dev/cancel does the same, also after its end, and keeps the record.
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
            description: NodeDrainSpec says which pods are to leave which node, and
              when.
            properties:
              after:
                description: After names a NodeDrain that must succeed before this
                  one begins. Meanwhile no pod is moved to this node.
                maxLength: 253
                pattern: ^[a-z0-9]([-a-z0-9.]*[a-z0-9])?$
                type: string
              concurrency:
                default: 4
                description: Concurrency is how many pods move at once. The node's
                  and the cluster's limits hold too.
                format: int32
                maximum: 100
                minimum: 1
                type: integer
              deadline:
                description: |-
                  Deadline is when the node will be lost. Pods that have not moved are evicted
                  in time to end by then, as with force, unless they block evictions or fallback is None.
                format: date-time
                type: string
              dryRun:
                description: DryRun changes nothing. The status then has the outcome
                  that each pod would have now.
                type: boolean
              fallback:
                default: Auto
                description: |-
                  Fallback is for pods that cannot move live: Handoff (and evict if that fails
                  too), Evict, or None, which leaves them running. Auto is Handoff, but leaves a bare
                  pod or a Job's pod that has no handoff hook, unless force is set or the deadline nears.
                enum:
                - Auto
                - Handoff
                - Evict
                - None
                type: string
              force:
                description: Force lets a pod be evicted that no controller will recreate.
                type: boolean
              nodeName:
                description: NodeName is the node to empty.
                maxLength: 253
                pattern: ^[a-z0-9]([-a-z0-9.]*[a-z0-9])?$
                type: string
              podSelector:
                description: PodSelector limits the drain to the pods that it matches.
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
              reason:
                description: Reason is for people. It is shown in events and in the
                  Node's condition.
                maxLength: 256
                type: string
              resourceName:
                description: ResourceName limits the drain to the pods that request
                  this resource, or claim a device of the DeviceClass of this name.
                type: string
              startTime:
                description: StartTime puts the drain off, and the cordon with it.
                format: date-time
                type: string
              ttlSecondsAfterFinished:
                default: 604800
                description: TTLSecondsAfterFinished is how long the NodeDrain stays
                  as history. Its expiry leaves the cordon.
                format: int32
                minimum: 0
                type: integer
              windowSeconds:
                description: WindowSeconds is how long after the start a move or an
                  eviction may still begin.
                format: int32
                minimum: 1
                type: integer
            required:
            - nodeName
            type: object
            x-kubernetes-validations:
            - message: the spec is immutable; create another NodeDrain
              rule: self == oldSelf
            - message: the deadline must be after the start time
              rule: '!has(self.startTime) || !has(self.deadline) || self.startTime
                < self.deadline'
          status:
            description: NodeDrainStatus is written by the controller.
            properties:
              completionTime:
                format: date-time
                type: string
              conditions:
                description: Conditions are Finished and Succeeded, for kubectl wait.
                items:
                  description: Condition contains details for one aspect of the current
                    state of this API Resource.
                  properties:
                    lastTransitionTime:
                      description: |-
                        lastTransitionTime is the last time the condition transitioned from one status to another.
                        This should be when the underlying condition changed.  If that is not known, then using the time when the API field changed is acceptable.
                      format: date-time
                      type: string
                    message:
                      description: |-
                        message is a human readable message indicating details about the transition.
                        This may be an empty string.
                      maxLength: 32768
                      type: string
                    observedGeneration:
                      description: |-
                        observedGeneration represents the .metadata.generation that the condition was set based upon.
                        For instance, if .metadata.generation is currently 12, but the .status.conditions[x].observedGeneration is 9, the condition is out of date
                        with respect to the current state of the instance.
                      format: int64
                      minimum: 0
                      type: integer
                    reason:
                      description: |-
                        reason contains a programmatic identifier indicating the reason for the condition's last transition.
                        Producers of specific condition types may define expected values and meanings for this field,
                        and whether the values are considered a guaranteed API.
                        The value should be a CamelCase string.
                        This field may not be empty.
                      maxLength: 1024
                      minLength: 1
                      pattern: ^[A-Za-z]([A-Za-z0-9_,:]*[A-Za-z0-9_])?$
                      type: string
                    status:
                      description: status of the condition, one of True, False, Unknown.
                      enum:
                      - "True"
                      - "False"
                      - Unknown
                      type: string
                    type:
                      description: type of condition in CamelCase or in foo.example.com/CamelCase.
                      maxLength: 316
                      pattern: ^([a-z0-9]([-a-z0-9]*[a-z0-9])?(\.[a-z0-9]([-a-z0-9]*[a-z0-9])?)*/)?(([A-Za-z0-9][-A-Za-z0-9_.]*)?[A-Za-z0-9])$
                      type: string
                  required:
                  - lastTransitionTime
                  - message
                  - reason
                  - status
                  - type
                  type: object
                type: array
                x-kubernetes-list-map-keys:
                - type
                x-kubernetes-list-type: map
              message:
                type: string
              phase:
                description: Phase is Pending, Draining, Succeeded or Failed.
                type: string
              pods:
                description: Pods are in the order in which they are taken, unless
                  a deadline leaves that to the queue.
                items:
                  description: DrainedPod is one pod's part in a drain.
                  properties:
                    bytes:
                      format: int64
                      type: integer
                    frozenMilliseconds:
                      format: int64
                      type: integer
                    message:
                      type: string
                    migration:
                      description: Migration is the pod's latest PodMigration.
                      type: string
                    name:
                      type: string
                    namespace:
                      type: string
                    onEviction:
                      description: 'OnEviction is set in a dry run: the outcome that
                        kubectl drain would have.'
                      type: string
                    outcome:
                      description: Outcome is what has become of a pod in a drain.
                      type: string
                    predictedMilliseconds:
                      description: 'PredictedMilliseconds and Bytes are set in a dry
                        run: the least pause of a live move, and what it would send.'
                      format: int64
                      type: integer
                    reason:
                      description: Reason is why the pod did not move live, or what
                        it waits for.
                      type: string
                    targetNode:
                      type: string
                    targetPod:
                      type: string
                    tries:
                      description: Tries counts the PodMigrations that the drain made
                        for it.
                      format: int32
                      type: integer
                    uid:
                      description: UID is the pod's.
                      type: string
                  required:
                  - name
                  - namespace
                  - outcome
                  - uid
                  type: object
                type: array
                x-kubernetes-list-type: atomic
              reason:
                description: DrainReason is why a NodeDrain failed.
                type: string
              remaining:
                description: Remaining counts the pods that have yet to leave.
                format: int32
                type: integer
              startTime:
                format: date-time
                type: string
            type: object
        required:
        - spec
        type: object
    selectableFields:
    - jsonPath: .spec.nodeName
    served: true
    storage: true
    subresources:
      status: {}
