---
apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata:
  annotations:
    controller-gen.kubebuilder.io/version: v0.23.0
  name: podmigrations.drover.dev
spec:
  group: drover.dev
  names:
    kind: PodMigration
    listKind: PodMigrationList
    plural: podmigrations
    shortNames:
    - pm
    singular: podmigration
  scope: Namespaced
  versions:
  - additionalPrinterColumns:
    - jsonPath: .spec.podName
      name: Pod
      type: string
    - jsonPath: .status.phase
      name: Phase
      type: string
    - jsonPath: .status.strategy
      name: Strategy
      type: string
    - jsonPath: .status.targetNode
      name: Node
      type: string
    - jsonPath: .status.targetPod
      name: New-Pod
      type: string
    - jsonPath: .status.source.sentBytes
      name: Bytes
      type: integer
    - jsonPath: .status.frozenMilliseconds
      name: Pause-ms
      type: integer
    - jsonPath: .status.reason
      name: Reason
      type: string
    - jsonPath: .metadata.creationTimestamp
      name: Age
      type: date
    - jsonPath: .status.engine
      name: Engine
      priority: 1
      type: string
    - jsonPath: .status.message
      name: Message
      priority: 1
      type: string
    name: v1alpha1
    schema:
      openAPIV3Schema:
        description: |-
          PodMigration moves one pod to another node. Deleting it before the commit
          cancels the move, and so does the annotation drover.dev/cancel, which keeps the record.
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
            description: PodMigrationSpec says what to move, where and how.
            properties:
              afterDeletion:
                description: |-
                  AfterDeletion is for a pod that is being deleted. Its handoff hook is called
                  with the successor that its own controller creates, and no pod is changed.
                type: boolean
              allowRestart:
                description: |-
                  AllowRestart lets Auto hand off a bare pod or a Job's pod that has no handoff
                  hook, which loses its memory and files. An eviction sets it.
                type: boolean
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
              coolDownSeconds:
                description: |-
                  CoolDownSeconds makes a pod that arrived by a move wait until it has stayed
                  that long, unless its node is being drained.
                format: int32
                minimum: 0
                type: integer
              deadline:
                description: |-
                  Deadline is a time by which the commit must be reached, whatever
                  timeoutSeconds allows. Waiting for a turn and a handoff do not put it off.
                format: date-time
                type: string
              dryRun:
                description: |-
                  DryRun stops after preflight. The status then says what would be done,
                  and no pod is touched or created.
                type: boolean
              evacuate:
                description: |-
                  Evacuate says that the pod has to leave its node, as for an eviction or a drain. The
                  migration goes before others, and timeoutSeconds counts from its last progress.
                type: boolean
              fromSnapshot:
                description: FromSnapshot names a PodSnapshot to restore in the pod's
                  place. The pod's present state is given up.
                maxLength: 253
                pattern: ^[a-z0-9]([-a-z0-9.]*[a-z0-9])?$
                type: string
              keepName:
                description: |-
                  KeepName gives the replacement the pod's own name, at the price of a second
                  pause or a longer one. By default a pod without a controller does, unless its annotation
                  drover.dev/keep-name is "false". The pod of a StatefulSet or of an unknown controller
                  always does. Any other gets a new name if it is handed off through its hook.
                type: boolean
              maxPause:
                description: |-
                  MaxPause is the longest pause to accept in a live move, such as 500ms. A
                  pod whose pause is predicted to be longer is not frozen, except to get its name back.
                maxLength: 32
                type: string
                x-kubernetes-validations:
                - message: must be a positive duration, such as 500ms
                  rule: duration(self) > duration('0s')
              podName:
                description: PodName is the pod to move, in the PodMigration's namespace.
                maxLength: 253
                pattern: ^[a-z0-9]([-a-z0-9.]*[a-z0-9])?$
                type: string
              scale:
                default: 0
                description: |-
                  Scale is always 0. A PodMigration owns the replacement for a while, and a
                  PodDisruptionBudget can only sync if the owner of each pod has a scale.
                format: int32
                maximum: 0
                minimum: 0
                type: integer
              standby:
                description: Standby is set by the pod's node, in the PodMigration
                  that keeps the standby which the pod asks for.
                maxLength: 32
                type: string
              stepDown:
                description: |-
                  StepDown has a pod that leads its group give the role to another member
                  before a live move too, as it does before a handoff. Both need its hook drover.dev/demote.
                type: boolean
              store:
                description: |-
                  Store is Snapshot (store the pod and let it run), Suspend (store it and end it, until it is
                  resumed) or SuspendIfNoRoom (move it, or else suspend it until a node has room).
                enum:
                - Snapshot
                - Suspend
                - SuspendIfNoRoom
                type: string
              strategy:
                description: Strategy is Auto (live, else a handoff if the pod is
                  safe to restart), Live (live or fail) or Handoff. The default is
                  Auto.
                enum:
                - Auto
                - Live
                - Handoff
                type: string
              targetNode:
                description: TargetNode is where to move it. Without one, the scheduler
                  picks.
                maxLength: 253
                pattern: ^[a-z0-9]([-a-z0-9.]*[a-z0-9])?$
                type: string
              timeoutSeconds:
                default: 600
                description: |-
                  TimeoutSeconds is the time allowed to reach the commit. A migration that
                  falls back to a handoff is allowed as much again. Time spent waiting for
                  its turn does not count, except for a disruption budget or a step-down.
                format: int32
                maximum: 86400
                minimum: 1
                type: integer
              verifyMemory:
                description: |-
                  VerifyMemory compares every page inside the pause, and fails the attempt if
                  the kernel's tracking has missed a write. The pause then grows with the pod.
                type: boolean
            required:
            - podName
            type: object
            x-kubernetes-validations:
            - message: the spec is immutable; create another PodMigration
              rule: self == oldSelf
            - message: a handoff after a deletion cannot be a dry run
              rule: '!(self.?afterDeletion.orValue(false) && self.?dryRun.orValue(false))'
            - message: a pod that goes to the store or comes from it has no targetNode,
                and no handoff
              rule: '!(has(self.store) && self.store in [''Snapshot'', ''Suspend'']
                || has(self.fromSnapshot)) || !has(self.targetNode) && self.?strategy.orValue(''Auto'')
                != ''Handoff'' && !self.?afterDeletion.orValue(false)'
            - message: fromSnapshot excludes store and dryRun
              rule: '!has(self.fromSnapshot) || !has(self.store) && !self.?dryRun.orValue(false)'
            - message: a standby takes its settings from its pod
              rule: '!has(self.standby) || !has(self.targetNode) && !has(self.strategy)
                && !has(self.store) && !has(self.fromSnapshot) && !has(self.keepName)
                && !has(self.deadline) && !self.?dryRun.orValue(false) && !self.?afterDeletion.orValue(false)
                && !self.?evacuate.orValue(false)'
          status:
            description: |-
              PodMigrationStatus is written by the controller, except for Source and
              Target, which belong to the two nodes' agents.
            properties:
              attempt:
                description: |-
                  Attempt counts from 1. Each attempt has one strategy and at most one
                  replacement, and the next begins only when it can no longer commit.
                format: int32
                type: integer
              checkpoint:
                description: Checkpoint is set once a sequential live move can be
                  undone only by a restore.
                properties:
                  attempt:
                    description: Attempt is the one that stored it. Each later one
                      is a restore.
                    format: int32
                    type: integer
                  node:
                    description: Node is the one that has it beside the source node,
                      or the source node if no other has. It is empty if the store
                      has.
                    type: string
                required:
                - attempt
                - node
                type: object
              completionTime:
                description: CompletionTime is when it ended. It expires counting
                  from then.
                format: date-time
                type: string
              conditions:
                description: 'Conditions are for kubectl wait: Succeeded, and Finished,
                  which also waits for the old pod to retire.'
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
              connections:
                description: Connections says what became of the pod's connections
                  in a live move.
                properties:
                  kept:
                    description: Kept counts the TCP connections and UDP flows that
                      were carried.
                    format: int32
                    type: integer
                  relayNodes:
                    description: RelayNodes are the nodes that translate the relayed
                      ones.
                    items:
                      type: string
                    type: array
                    x-kubernetes-list-type: atomic
                  relayed:
                    description: |-
                      Relayed counts those of Kept whose peer is outside the cluster. They last
                      for as long as the node that translates them does.
                    format: int32
                    type: integer
                  reset:
                    description: Reset counts the TCP connections that were reset.
                    format: int32
                    type: integer
                  resets:
                    description: Resets says which, and why.
                    items:
                      description: ConnectionReset is the connections that were reset
                        for one reason.
                      properties:
                        count:
                          format: int32
                          type: integer
                        message:
                          type: string
                        peers:
                          description: Peers are the addresses and ports of the first
                            few.
                          items:
                            type: string
                          maxItems: 8
                          type: array
                          x-kubernetes-list-type: atomic
                        reason:
                          description: ResetReason is why connections were not kept.
                          type: string
                      required:
                      - count
                      - message
                      - reason
                      type: object
                    type: array
                    x-kubernetes-list-type: atomic
                  udpKept:
                    description: |-
                      UDPKept counts the UDP flows among Kept, and UDPLost those whose peers are now
                      spoken to from another address or port, or not reached.
                    format: int32
                    type: integer
                  udpLost:
                    format: int32
                    type: integer
                required:
                - kept
                - reset
                type: object
              deadline:
                description: |-
                  Deadline is when the migration is given up if it has not committed. It does
                  not hold while the migration waits for its turn, and is put off by that wait.
                format: date-time
                type: string
              engine:
                description: 'Engine is what captured the pod in a live move: CRIU,
                  Runc or Kubelet.'
                type: string
              failover:
                description: Failover is set if the pod went on from its standby's
                  checkpoint, and so lost some time.
                properties:
                  checkpointAt:
                    description: CheckpointAt is when the pod was as it resumed.
                    format: date-time
                    type: string
                  lostMilliseconds:
                    description: LostMilliseconds is the time from then until its
                      node fell silent.
                    format: int64
                    type: integer
                required:
                - checkpointAt
                - lostMilliseconds
                type: object
              frozenMilliseconds:
                description: FrozenMilliseconds is how long the program ran nowhere.
                  If it paused twice to keep its name, it is the longer time.
                format: int64
                type: integer
              handoffPeerIP:
                description: |-
                  HandoffPeerIP, once set, asks the source node to call the pod's handoff
                  hook with the replacement, which has this address.
                type: string
              heldCopy:
                description: |-
                  HeldCopy is Resume or Discard: what the target is to do with a whole copy of the
                  pod if the source says nothing. Until it is set, the target keeps that copy.
                type: string
              ledger:
                description: Ledger is what the controller needs to carry on after
                  a restart.
                properties:
                  addresses:
                    description: Addresses and APIClient are what the source has reported
                      of the old pod.
                    properties:
                      kept:
                        description: Kept are those that the program knows. They work
                          for as long as its pod lasts.
                        items:
                          type: string
                        maxItems: 16
                        type: array
                        x-kubernetes-list-type: atomic
                      passing:
                        description: Passing means that its other present addresses
                          go on working for ten minutes.
                        type: boolean
                      pinned:
                        description: Pinned means that the CNI will give the replacement
                          the very same addresses. They are only kept silent in the
                          pause.
                        type: boolean
                    type: object
                  apiClient:
                    type: boolean
                  beats:
                    description: Beats is what the source last reported of a long
                      preflight.
                    format: int32
                    type: integer
                  budgets:
                    description: Budgets names the pod's PodDisruptionBudgets, once
                      the attempt has its turn under them.
                    items:
                      type: string
                    type: array
                    x-kubernetes-list-type: atomic
                  byDigest:
                    description: ByDigest means that a tag has moved, so that replacements
                      ask for the digests of the old pod's images.
                    type: boolean
                  cause:
                    description: Cause is why it was given up. Without one, it is
                      merely planned anew.
                    properties:
                      message:
                        description: Message gives the particulars; the reason's Advice
                          says what to do.
                        type: string
                      reason:
                        description: Reason names why a migration failed, or why it
                          was not live.
                        type: string
                    required:
                    - reason
                    type: object
                  cramped:
                    description: Cramped means that the target has no room for an
                      interim pod beside the replacement.
                    type: boolean
                  deletedByOther:
                    description: DeletedByOther means that the old pod was seen deleted,
                      and not by its agent for the commit.
                    type: boolean
                  deletionCost:
                    description: DeletionCost is the old pod's pod-deletion-cost annotation.
                    type: string
                  disks:
                    description: Disks lists those volumes, if each of them is one.
                    items:
                      description: Disk is a CSI volume that Kubernetes attaches to
                        no second node before the first has unmounted it.
                      properties:
                        claim:
                          type: string
                        driver:
                          type: string
                        handle:
                          type: string
                        onePod:
                          description: OnePod means that it is ReadWriteOncePod.
                          type: boolean
                        volume:
                          description: Volume names the PersistentVolume.
                          type: string
                      required:
                      - claim
                      - driver
                      - handle
                      - volume
                      type: object
                    type: array
                    x-kubernetes-list-type: atomic
                  faults:
                    description: Faults counts the attempts of the present strategy
                      that were undone.
                    format: int32
                    type: integer
                  herald:
                    description: |-
                      Herald is the record of a pod that asks for the disks on the target, and runs nothing. A kubelet mounts a disk only
                      after it has reported it in use, and with a herald it does so before the pause.
                    properties:
                      awaited:
                        description: Awaited means that the source is not to pause
                          yet.
                        type: boolean
                      heard:
                        description: Heard means that the target's kubelet has made
                          that report.
                        type: boolean
                      pod:
                        description: Pod is its name, for as long as it may exist.
                        type: string
                      sentAt:
                        description: SentAt is when it was created, or refused.
                        format: date-time
                        type: string
                    type: object
                  labels:
                    additionalProperties:
                      type: string
                    description: Labels are those taken off the old pod so that it
                      leaves its Services.
                    type: object
                  lacksOnlyNode:
                    description: LacksOnlyNode means that a dry run has found nothing
                      against a live move but the nodes.
                    type: boolean
                  leaderGroup:
                    description: LeaderGroup is the old pod's.
                    type: string
                  order:
                    description: HandoffOrder is the way in which a replacement takes
                      over in a handoff.
                    type: string
                  owners:
                    description: Owners are the old pod's, and will be the replacement's.
                    items:
                      description: |-
                        OwnerReference contains enough information to let you identify an owning
                        object. An owning object must be in the same namespace as the dependent, or
                        be cluster-scoped, so there is no namespace field.
                      properties:
                        apiVersion:
                          description: API version of the referent.
                          type: string
                        blockOwnerDeletion:
                          description: |-
                            If true, AND if the owner has the "foregroundDeletion" finalizer, then
                            the owner cannot be deleted from the key-value store until this
                            reference is removed.
                            See https://kubernetes.io/docs/concepts/architecture/garbage-collection/#foreground-deletion
                            for how the garbage collector interacts with this field and enforces the foreground deletion.
                            Defaults to false.
                            To set this field, a user needs "delete" permission of the owner,
                            otherwise 422 (Unprocessable Entity) will be returned.
                          type: boolean
                        controller:
                          description: If true, this reference points to the managing
                            controller.
                          type: boolean
                        kind:
                          description: |-
                            Kind of the referent.
                            More info: https://git.k8s.io/community/contributors/devel/sig-architecture/api-conventions.md#types-kinds
                          type: string
                        name:
                          description: |-
                            Name of the referent.
                            More info: https://kubernetes.io/docs/concepts/overview/working-with-objects/names#names
                          type: string
                        uid:
                          description: |-
                            UID of the referent.
                            More info: https://kubernetes.io/docs/concepts/overview/working-with-objects/names#uids
                          type: string
                      required:
                      - apiVersion
                      - kind
                      - name
                      - uid
                      type: object
                      x-kubernetes-map-type: atomic
                    type: array
                    x-kubernetes-list-type: atomic
                  parkedRestarts:
                    description: ParkedRestarts is the replacement's restart count
                      when it was parked.
                    format: int32
                    type: integer
                  priority:
                    description: Priority is the old pod's.
                    format: int32
                    type: integer
                  progressAt:
                    description: ProgressAt is when the wait for a turn ended, or
                      the source was seen to have reached SentBytes or Beats.
                    format: date-time
                    type: string
                  queuedSince:
                    description: QueuedSince is set while the migration waits for
                      its turn.
                    format: date-time
                    type: string
                  quotaHeldAt:
                    description: QuotaHeldAt is about when another migration last
                      had the room that a ResourceQuota leaves for the replacement.
                    format: date-time
                    type: string
                  rename:
                    description: Rename is the ledger's part for the move out of an
                      interim pod.
                    properties:
                      connections:
                        description: |-
                          ConnectionReport says what became of the pod's connections, or in a dry run what
                          would. Those between loopback addresses are always kept, and not counted.
                        properties:
                          kept:
                            description: Kept counts the TCP connections and UDP flows
                              that were carried.
                            format: int32
                            type: integer
                          relayNodes:
                            description: RelayNodes are the nodes that translate the
                              relayed ones.
                            items:
                              type: string
                            type: array
                            x-kubernetes-list-type: atomic
                          relayed:
                            description: |-
                              Relayed counts those of Kept whose peer is outside the cluster. They last
                              for as long as the node that translates them does.
                            format: int32
                            type: integer
                          reset:
                            description: Reset counts the TCP connections that were
                              reset.
                            format: int32
                            type: integer
                          resets:
                            description: Resets says which, and why.
                            items:
                              description: ConnectionReset is the connections that
                                were reset for one reason.
                              properties:
                                count:
                                  format: int32
                                  type: integer
                                message:
                                  type: string
                                peers:
                                  description: Peers are the addresses and ports of
                                    the first few.
                                  items:
                                    type: string
                                  maxItems: 8
                                  type: array
                                  x-kubernetes-list-type: atomic
                                reason:
                                  description: ResetReason is why connections were
                                    not kept.
                                  type: string
                              required:
                              - count
                              - message
                              - reason
                              type: object
                            type: array
                            x-kubernetes-list-type: atomic
                          udpKept:
                            description: |-
                              UDPKept counts the UDP flows among Kept, and UDPLost those whose peers are now
                              spoken to from another address or port, or not reached.
                            format: int32
                            type: integer
                          udpLost:
                            format: int32
                            type: integer
                        required:
                        - kept
                        - reset
                        type: object
                      failures:
                        description: Failures counts those that have failed.
                        format: int32
                        type: integer
                      frozenMilliseconds:
                        description: FrozenMilliseconds and Connections are those
                          of the one that worked.
                        format: int64
                        type: integer
                      givenUp:
                        description: GivenUp means that the interim pod stays.
                        type: boolean
                      migration:
                        description: Migration names the latest such PodMigration.
                        type: string
                      setback:
                        description: Setback is why the latest has, if it has.
                        properties:
                          message:
                            description: Message gives the particulars; the reason's
                              Advice says what to do.
                            type: string
                          reason:
                            description: Reason names why a migration failed, or why
                              it was not live.
                            type: string
                        required:
                        - reason
                        type: object
                      to:
                        description: To is the name, in the ledger of the PodMigration
                          that makes that move. The rest is in the ledger of its owner.
                        type: string
                      unbudgeted:
                        description: Unbudgeted means that one was refused for spec.maxPause,
                          which must not cost the pod its name.
                        type: boolean
                    type: object
                  restartWithheld:
                    description: RestartWithheld means that the migration failed where
                      a handoff would have been tried, had it been allowed.
                    type: boolean
                  restarts:
                    description: |-
                      Restarts is the restart count of the pod whose memory matters: the old pod
                      in a live move, and the replacement once a handoff hook is called.
                    format: int32
                    type: integer
                  room:
                    description: Room is the node that a dry run has found for the
                      pod.
                    type: string
                  sentBytes:
                    format: int64
                    type: integer
                  sequence:
                    description: Sequence is the record of a sequential move.
                    properties:
                      keepName:
                        description: KeepName means that the replacement has the old
                          pod's name.
                        type: boolean
                      previousPod:
                        description: PreviousPod and PreviousPodUID are the last attempt's
                          pod, which must go first.
                        type: string
                      previousPodUID:
                        description: |-
                          UID is a type that holds unique ID values, including UUIDs.  Because we
                          don't ONLY use UUIDs, this is an alias to string.  Being a type captures
                          intent and helps make sure that UIDs and names do not get conflated.
                        type: string
                      setback:
                        description: Setback is why an earlier try failed.
                        properties:
                          message:
                            description: Message gives the particulars; the reason's
                              Advice says what to do.
                            type: string
                          reason:
                            description: Reason names why a migration failed, or why
                              it was not live.
                            type: string
                        required:
                        - reason
                        type: object
                      sourceTries:
                        description: SourceTries counts those of them that were on
                          the source node.
                        format: int32
                        type: integer
                      template:
                        description: Template is the ControllerRevision that holds
                          the replacement's spec.
                        type: string
                      tries:
                        description: Tries counts the replacements that were begun
                          after the old pod's deletion.
                        format: int32
                        type: integer
                      why:
                        description: Why says so in words.
                        type: string
                    type: object
                  shelter:
                    description: Shelter says how far the migration has come in taking
                      what the old pod owns, while that pod may be removed at any
                      moment.
                    type: string
                  since:
                    description: Since is when the phase, or its step, began.
                    format: date-time
                    type: string
                  singleNodeVolume:
                    description: SingleNodeVolume means that the replacement cannot
                      have its volumes until the old pod is gone.
                    type: boolean
                  sourceGated:
                    description: SourceGated means that only a readiness gate kept
                      the old pod from being ready.
                    type: boolean
                  sourceUnready:
                    description: SourceUnready means that the old pod's containers
                      were not ready when it moved.
                    type: boolean
                  standby:
                    description: Standing is the ledger's part for a standby, and
                      for a move of a pod that has one.
                    properties:
                      call:
                        description: Call is set once the standby carries out another
                          PodMigration.
                        properties:
                          name:
                            type: string
                          terms:
                            description: Terms are what a move keeps to. A PodMigration's
                              spec has them, and a policy gives those that it leaves
                              out.
                            properties:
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
                              maxPause:
                                description: |-
                                  MaxPause is the longest pause to accept in a live move, such as 500ms. A
                                  pod whose pause is predicted to be longer is not frozen, except to get its name back.
                                maxLength: 32
                                type: string
                                x-kubernetes-validations:
                                - message: must be a positive duration, such as 500ms
                                  rule: duration(self) > duration('0s')
                              strategy:
                                description: Strategy is Auto (live, else a handoff
                                  if the pod is safe to restart), Live (live or fail)
                                  or Handoff. The default is Auto.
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
                            type: object
                          uid:
                            description: |-
                              UID is a type that holds unique ID values, including UUIDs.  Because we
                              don't ONLY use UUIDs, this is an alias to string.  Being a type captures
                              intent and helps make sure that UIDs and names do not get conflated.
                            type: string
                        required:
                        - name
                        - terms
                        - uid
                        type: object
                      calls:
                        description: Calls means that this move asks the standby in
                          status.standby to carry it out. Otherwise that has to make
                          way.
                        type: boolean
                      copied:
                        description: Copied is what the replacement was made from,
                          in any live move.
                        properties:
                          annotations:
                            additionalProperties:
                              type: string
                            type: object
                          essence:
                            description: Essence covers all that a standby cannot
                              follow.
                            type: string
                          labels:
                            additionalProperties:
                              type: string
                            type: object
                          spec:
                            description: Spec covers that part of it, which no copy
                              can follow.
                            type: string
                        required:
                        - essence
                        type: object
                      dismissal:
                        description: Dismissal asks the source's agent to give the
                          standby up. Only a source that lives can do without the
                          checkpoint.
                        properties:
                          message:
                            description: Message gives the particulars; the reason's
                              Advice says what to do.
                            type: string
                          reason:
                            description: Reason names why a migration failed, or why
                              it was not live.
                            type: string
                        required:
                        - reason
                        type: object
                      failingOver:
                        description: FailingOver means that the source node has been
                          declared out of service.
                        type: boolean
                      inDoubtSince:
                        description: InDoubtSince is when the pod's node was found
                          not ready. From then on the migration may own what the pod
                          did, and a Job's pod itself.
                        format: date-time
                        type: string
                      tolerated:
                        additionalProperties:
                          format: int64
                          type: integer
                        description: Tolerated is how long the pod would have stayed
                          on that node. The standby has it stay until it is declared
                          off.
                        type: object
                      withdrawal:
                        description: Withdrawal is why it no longer wants that.
                        properties:
                          message:
                            description: Message gives the particulars; the reason's
                              Advice says what to do.
                            type: string
                          reason:
                            description: Reason names why a migration failed, or why
                              it was not live.
                            type: string
                        required:
                        - reason
                        type: object
                    type: object
                  step:
                    description: Step is a part of a phase.
                    type: string
                  storing:
                    description: Storing is the ledger's part for a pod that goes
                      to the store, or comes from it.
                    properties:
                      failures:
                        description: Failures counts the restores that have failed
                          in a row, and Setback is why the latest has.
                        format: int32
                        type: integer
                      faults:
                        description: Faults counts the failures for which neither
                          the node nor the store was to blame.
                        format: int32
                        type: integer
                      holdsBinding:
                        description: |-
                          HoldsBinding has the admission policy refuse the pod a node while it is Suspended. Its owner has it then, and
                          would take a kubelet's rejection for the program's end.
                        type: boolean
                      insteadOfHandoff:
                        description: InsteadOfHandoff means that nodes have room and
                          are unfit. The pod is handed off if it cannot be stored.
                        type: boolean
                      mode:
                        description: Mode is Snapshot or Suspend if the attempts store
                          the pod.
                        enum:
                        - Snapshot
                        - Suspend
                        - SuspendIfNoRoom
                        type: string
                      readPacks:
                        description: ReadPacks is how far it has got with a snapshot
                          for which a pod is to be given up.
                        format: int32
                        type: integer
                      setback:
                        description: |-
                          Problem is a named cause. As an error it travels from where it was found to
                          the status.
                        properties:
                          message:
                            description: Message gives the particulars; the reason's
                              Advice says what to do.
                            type: string
                          reason:
                            description: Reason names why a migration failed, or why
                              it was not live.
                            type: string
                        required:
                        - reason
                        type: object
                      triedNodes:
                        description: TriedNodes have lately been given a restore,
                          so that the scheduler is asked for another.
                        items:
                          type: string
                        type: array
                      verified:
                        description: Verified means that the controller has found
                          the whole snapshot in the store.
                        type: boolean
                    type: object
                  undoneFrom:
                    description: UndoneFrom is the phase that the attempt had reached
                      when it was given up.
                    type: string
                  unplaced:
                    description: Unplaced means that the scheduler has found no node
                      for the replacement.
                    type: boolean
                type: object
              message:
                description: Message says what is awaited or how it ended, with any
                  cause and what to do about it.
                type: string
              onEviction:
                description: |-
                  OnEviction is set by a dry run that names no target: what kubectl drain would do to
                  the pod. It is Moved, Suspended, HandedOff, Evicted, Lost, Blocked or Skipped, as in a NodeDrain.
                type: string
              phase:
                description: |-
                  Phase is how far a migration has come. More may be added; only the two final
                  ones are fixed.
                type: string
              policy:
                description: Policy is the MigrationPolicy that selected the pod,
                  as it was then.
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
                      rule: duration(self) >= duration('1s') && duration(self) <=
                        duration('24h')
                  maxPause:
                    description: |-
                      MaxPause is the longest pause to accept in a live move, such as 500ms. A
                      pod whose pause is predicted to be longer is not frozen, except to get its name back.
                    maxLength: 32
                    type: string
                    x-kubernetes-validations:
                    - message: must be a positive duration, such as 500ms
                      rule: duration(self) > duration('0s')
                  name:
                    type: string
                  onEviction:
                    description: 'OnEviction stands for the label drover.dev/on-eviction:
                      migrate, handoff, block or evict.'
                    enum:
                    - migrate
                    - handoff
                    - block
                    - evict
                    type: string
                  standby:
                    description: Standby stands for the annotation drover.dev/standby.
                    maxLength: 32
                    type: string
                    x-kubernetes-validations:
                    - message: must be warm, none, or a period from 2s to 1h
                      rule: self in ['warm', 'none'] || self.matches('^([0-9.]+(ms|s|m|h))+$')
                        && duration(self) >= duration('2s') && duration(self) <= duration('1h')
                  strategy:
                    description: Strategy is Auto (live, else a handoff if the pod
                      is safe to restart), Live (live or fail) or Handoff. The default
                      is Auto.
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
                - name
                type: object
              problems:
                description: |-
                  Problems lists up to 32 that made the migration fail, or kept it from being
                  live. Reason names the first, except during a wait.
                items:
                  description: |-
                    Problem is a named cause. As an error it travels from where it was found to
                    the status.
                  properties:
                    message:
                      description: Message gives the particulars; the reason's Advice
                        says what to do.
                      type: string
                    reason:
                      description: Reason names why a migration failed, or why it
                        was not live.
                      type: string
                  required:
                  - reason
                  type: object
                type: array
                x-kubernetes-list-type: atomic
              reason:
                description: Reason is why the migration failed, why it was not live,
                  or why it waits for its turn.
                type: string
              reservation:
                description: Reservation keeps others from creating a pod in the moving
                  one's place.
                properties:
                  ownerUID:
                    description: OwnerUID is a controller that may create no pod.
                    type: string
                  podName:
                    description: PodName is a name that no other pod may be given.
                    type: string
                  until:
                    description: Until ends the reservation, if the migration has
                      not ended before.
                    format: date-time
                    type: string
                type: object
              scale:
                description: Scale is always 0; see spec.scale.
                format: int32
                type: integer
              sequential:
                description: |-
                  Sequential means that the pod cannot exist beside its replacement, so that
                  it is deleted before that is created.
                type: boolean
              snapshot:
                description: Snapshot names the PodSnapshot that is written or restored.
                type: string
              source:
                description: |-
                  SourceReport is the source agent's part of a PodMigration. A final state is never
                  taken back, so a report that was held up on its way cannot replace a later one.
                properties:
                  addresses:
                    description: Addresses says which of the pod's addresses go on
                      working.
                    properties:
                      kept:
                        description: Kept are those that the program knows. They work
                          for as long as its pod lasts.
                        items:
                          type: string
                        maxItems: 16
                        type: array
                        x-kubernetes-list-type: atomic
                      passing:
                        description: Passing means that its other present addresses
                          go on working for ten minutes.
                        type: boolean
                      pinned:
                        description: Pinned means that the CNI will give the replacement
                          the very same addresses. They are only kept silent in the
                          pause.
                        type: boolean
                    type: object
                  apiClient:
                    description: APIClient means that the pod calls the API server,
                      and so may have cached its token.
                    type: boolean
                  attempt:
                    description: Attempt is the attempt that this report is about.
                    format: int32
                    type: integer
                  beats:
                    description: Beats grows every few seconds while a long preflight
                      gets on, or waits for others that do.
                    format: int32
                    type: integer
                  cleanedUp:
                    description: CleanedUp means that nothing of a live attempt is
                      left on the node.
                    type: boolean
                  connections:
                    description: |-
                      ConnectionReport says what became of the pod's connections, or in a dry run what
                      would. Those between loopback addresses are always kept, and not counted.
                    properties:
                      kept:
                        description: Kept counts the TCP connections and UDP flows
                          that were carried.
                        format: int32
                        type: integer
                      relayNodes:
                        description: RelayNodes are the nodes that translate the relayed
                          ones.
                        items:
                          type: string
                        type: array
                        x-kubernetes-list-type: atomic
                      relayed:
                        description: |-
                          Relayed counts those of Kept whose peer is outside the cluster. They last
                          for as long as the node that translates them does.
                        format: int32
                        type: integer
                      reset:
                        description: Reset counts the TCP connections that were reset.
                        format: int32
                        type: integer
                      resets:
                        description: Resets says which, and why.
                        items:
                          description: ConnectionReset is the connections that were
                            reset for one reason.
                          properties:
                            count:
                              format: int32
                              type: integer
                            message:
                              type: string
                            peers:
                              description: Peers are the addresses and ports of the
                                first few.
                              items:
                                type: string
                              maxItems: 8
                              type: array
                              x-kubernetes-list-type: atomic
                            reason:
                              description: ResetReason is why connections were not
                                kept.
                              type: string
                          required:
                          - count
                          - message
                          - reason
                          type: object
                        type: array
                        x-kubernetes-list-type: atomic
                      udpKept:
                        description: |-
                          UDPKept counts the UDP flows among Kept, and UDPLost those whose peers are now
                          spoken to from another address or port, or not reached.
                        format: int32
                        type: integer
                      udpLost:
                        format: int32
                        type: integer
                    required:
                    - kept
                    - reset
                    type: object
                  endedSessions:
                    description: EndedSessions counts the execs, attaches and ephemeral
                      containers that were ended for the move.
                    format: int32
                    type: integer
                  engine:
                    description: Engine is a way to capture a pod's processes.
                    type: string
                  fileBytes:
                    description: FileBytes is the file content that preflight found
                      to move.
                    format: int64
                    type: integer
                  frozenMilliseconds:
                    format: int64
                    type: integer
                  frozenSentBytes:
                    description: FrozenSentBytes is the part of SentBytes that was
                      sent inside the pause.
                    format: int64
                    type: integer
                  hookMounts:
                    additionalProperties:
                      type: string
                    description: HookMounts holds a digest of each of the node's files
                      and folders that a runtime hook has mounted, by its path there.
                    type: object
                  images:
                    additionalProperties:
                      type: string
                    description: |-
                      Images holds the image ID of each running container, by container name, and
                      of each image volume, by "CONTAINER at MOUNTPATH". A host path has a digest there.
                    type: object
                  memoryBytes:
                    description: MemoryBytes is the memory that preflight found to
                      move.
                    format: int64
                    type: integer
                  pause:
                    description: PauseReport tells how a live move's pause came about.
                    properties:
                      dirtyBytesPerSecond:
                        description: DirtyBytesPerSecond is how fast the pod changed
                          its memory and files before the last round.
                        format: int64
                        type: integer
                      linkBytesPerSecond:
                        description: LinkBytesPerSecond is how fast the pre-copy went.
                        format: int64
                        type: integer
                      predictedMilliseconds:
                        description: PredictedMilliseconds is the pause that was expected
                          after the last round. In a dry run it is the least pause.
                        format: int64
                        type: integer
                      slowedToMillicores:
                        description: SlowedToMillicores is the lowest CPU limit under
                          which the pod's containers were put, if any.
                        format: int64
                        type: integer
                      steps:
                        description: Steps are the parts of the pause, in order.
                        items:
                          description: PauseStep is one part of the pause.
                          properties:
                            microseconds:
                              format: int64
                              type: integer
                            name:
                              type: string
                          required:
                          - microseconds
                          - name
                          type: object
                        maxItems: 32
                        type: array
                        x-kubernetes-list-type: atomic
                      tracking:
                        description: |-
                          Tracking is how written pages were found. It is Hashing if the kernel vouched for none,
                          as in a pod whose processes are all small.
                        type: string
                    type: object
                  problems:
                    description: |-
                      Problems says why the state is Refused or Undone, the weightiest first. With Committed
                      it asks the target to abort, and with Stored it says why the target did.
                    items:
                      description: |-
                        Problem is a named cause. As an error it travels from where it was found to
                        the status.
                      properties:
                        message:
                          description: Message gives the particulars; the reason's
                            Advice says what to do.
                          type: string
                        reason:
                          description: Reason names why a migration failed, or why
                            it was not live.
                          type: string
                      required:
                      - reason
                      type: object
                    maxItems: 16
                    type: array
                    x-kubernetes-list-type: atomic
                  queued:
                    description: Queued means that preflight waits for those of other
                      pods.
                    type: boolean
                  reliances:
                    description: Reliances are the features that the target must have,
                      each with what needs it.
                    items:
                      description: Reliance is something in a pod that stays right
                        only on a node with a certain feature.
                      properties:
                        feature:
                          description: Feature is something that only some nodes can
                            do.
                          type: string
                        message:
                          description: Message names the process and the object.
                          type: string
                      required:
                      - feature
                      - message
                      type: object
                    maxItems: 16
                    type: array
                    x-kubernetes-list-type: atomic
                  resumptions:
                    description: |-
                      Resumptions counts the streams and calls that were taken up again, within
                      this attempt, after a broken connection or a corrupt chunk.
                    format: int32
                    type: integer
                  rounds:
                    description: Rounds counts the finished pre-copy rounds.
                    format: int32
                    type: integer
                  seLinuxLabels:
                    description: SELinuxLabels means that the runtime has given the
                      pod labels, as it must for the replacement.
                    type: boolean
                  sentBytes:
                    description: SentBytes is what has been sent so far.
                    format: int64
                    type: integer
                  standby:
                    description: StandbyReport says how fresh a standby is.
                    properties:
                      checkpointAt:
                        description: CheckpointAt is when the pod was frozen for the
                          checkpoint that the standby holds.
                        format: date-time
                        type: string
                      fedAt:
                        description: FedAt is when the latest round that is reported
                          began. The standby has all that the pod had written by then.
                        format: date-time
                        type: string
                      pauseMilliseconds:
                        description: PauseMilliseconds is how long it was frozen for
                          that checkpoint.
                        format: int64
                        type: integer
                      setback:
                        description: Setback is why the latest try at a checkpoint
                          failed, if it did. The one before still stands.
                        properties:
                          message:
                            description: Message gives the particulars; the reason's
                              Advice says what to do.
                            type: string
                          reason:
                            description: Reason names why a migration failed, or why
                              it was not live.
                            type: string
                        required:
                        - reason
                        type: object
                    type: object
                  state:
                    description: State is empty during preflight.
                    type: string
                  uploadedBytes:
                    description: UploadedBytes is what has gone to the snapshot store.
                      SentBytes then counts the copy to the node's own disk too.
                    format: int64
                    type: integer
                required:
                - attempt
                - state
                type: object
                x-kubernetes-validations:
                - message: a final report cannot be taken back
                  rule: self.attempt != oldSelf.attempt || !(oldSelf.state in ['Refused',
                    'Moved', 'Undone', 'HandedOver', 'Snapshotted']) || self.state
                    == oldSelf.state && (self.?cleanedUp.orValue(false) || !oldSelf.?cleanedUp.orValue(false))
                - message: preflight cannot begin again
                  rule: self.attempt != oldSelf.attempt || size(oldSelf.state) ==
                    0 || size(self.state) > 0
              sourceIPs:
                description: |-
                  SourceIPs and TargetIPs are the two pods' addresses. Other nodes let only
                  connections with the first be switched, and only to the second.
                items:
                  type: string
                type: array
                x-kubernetes-list-type: atomic
              sourceNode:
                description: SourceNode is where the pod ran.
                type: string
              sourcePodUID:
                description: SourcePodUID is the old pod's.
                type: string
              standby:
                description: Standby names the PodMigration of the pod's standby,
                  which carries this one out or makes way for it.
                type: string
              startTime:
                description: StartTime is when the controller took the migration up.
                format: date-time
                type: string
              storeAccess:
                description: StoreAccess is for the node that writes or restores the
                  snapshot in this attempt.
                properties:
                  baseID:
                    description: BaseID names an earlier one to share with.
                    type: string
                  id:
                    type: string
                  lineage:
                    description: Lineage is the prefix in the store of the pod's snapshots,
                      and ID the name of this one.
                    type: string
                  memoryBytes:
                    description: MemoryBytes is what a restore needs.
                    format: int64
                    type: integer
                  sealedKeys:
                    description: SealedKeys has its key and that of any base, for
                      one node's agent alone.
                    format: byte
                    type: string
                  url:
                    description: URL is the store's.
                    type: string
                required:
                - id
                - lineage
                - sealedKeys
                - url
                type: object
              strategy:
                description: 'Strategy is what was done, or is being tried: Live or
                  Handoff.'
                enum:
                - Auto
                - Live
                - Handoff
                type: string
              target:
                description: TargetReport is the target agent's part of a PodMigration.
                  A final state is never taken back.
                properties:
                  attempt:
                    description: Attempt is the attempt that this report is about.
                    format: int32
                    type: integer
                  cleanedUp:
                    description: CleanedUp means that no staged state is left on the
                      node.
                    type: boolean
                  connections:
                    description: |-
                      ConnectionReport says what became of the pod's connections, or in a dry run what
                      would. Those between loopback addresses are always kept, and not counted.
                    properties:
                      kept:
                        description: Kept counts the TCP connections and UDP flows
                          that were carried.
                        format: int32
                        type: integer
                      relayNodes:
                        description: RelayNodes are the nodes that translate the relayed
                          ones.
                        items:
                          type: string
                        type: array
                        x-kubernetes-list-type: atomic
                      relayed:
                        description: |-
                          Relayed counts those of Kept whose peer is outside the cluster. They last
                          for as long as the node that translates them does.
                        format: int32
                        type: integer
                      reset:
                        description: Reset counts the TCP connections that were reset.
                        format: int32
                        type: integer
                      resets:
                        description: Resets says which, and why.
                        items:
                          description: ConnectionReset is the connections that were
                            reset for one reason.
                          properties:
                            count:
                              format: int32
                              type: integer
                            message:
                              type: string
                            peers:
                              description: Peers are the addresses and ports of the
                                first few.
                              items:
                                type: string
                              maxItems: 8
                              type: array
                              x-kubernetes-list-type: atomic
                            reason:
                              description: ResetReason is why connections were not
                                kept.
                              type: string
                          required:
                          - count
                          - message
                          - reason
                          type: object
                        type: array
                        x-kubernetes-list-type: atomic
                      udpKept:
                        description: |-
                          UDPKept counts the UDP flows among Kept, and UDPLost those whose peers are now
                          spoken to from another address or port, or not reached.
                        format: int32
                        type: integer
                      udpLost:
                        format: int32
                        type: integer
                    required:
                    - kept
                    - reset
                    type: object
                  failover:
                    description: Failover is set if the pod's state is that of a standby's
                      checkpoint.
                    properties:
                      checkpointAt:
                        description: CheckpointAt is when the pod was as it resumed.
                        format: date-time
                        type: string
                      lostMilliseconds:
                        description: LostMilliseconds is the time from then until
                          its node fell silent.
                        format: int64
                        type: integer
                    required:
                    - checkpointAt
                    - lostMilliseconds
                    type: object
                  frozenMilliseconds:
                    description: |-
                      FrozenMilliseconds and Connections are set after a restore from a stored
                      checkpoint, or after Held, of which the source may hear nothing.
                    format: int64
                    type: integer
                  loadMilliseconds:
                    description: |-
                      LoadMilliseconds is how long the resumed program ran before it had all its
                      memory. Until then, the first touch of a page may wait for it.
                    format: int64
                    type: integer
                  problem:
                    description: Problem says why the state is Aborted, or what the
                      pod lost after it resumed.
                    properties:
                      message:
                        description: Message gives the particulars; the reason's Advice
                          says what to do.
                        type: string
                      reason:
                        description: Reason names why a migration failed, or why it
                          was not live.
                        type: string
                    required:
                    - reason
                    type: object
                  state:
                    description: TargetState is where the target node stands in one
                      attempt.
                    type: string
                required:
                - attempt
                - state
                type: object
                x-kubernetes-validations:
                - message: a final report cannot be taken back
                  rule: self.attempt != oldSelf.attempt || !(oldSelf.state in ['Resumed',
                    'Aborted']) || self.state == oldSelf.state && (self.?cleanedUp.orValue(false)
                    || !oldSelf.?cleanedUp.orValue(false))
                - message: a report of Parked cannot be taken back
                  rule: self.attempt != oldSelf.attempt || oldSelf.state != 'Parked'
                    || self.state != 'AwaitingSpace'
                - message: a report of Held cannot be taken back
                  rule: self.attempt != oldSelf.attempt || oldSelf.state != 'Held'
                    || !(self.state in ['AwaitingSpace', 'Parked'])
              targetIPs:
                items:
                  type: string
                type: array
                x-kubernetes-list-type: atomic
              targetNode:
                description: TargetNode is where the replacement was placed.
                type: string
              targetOutOfService:
                description: |-
                  TargetOutOfService means that this attempt's target node was deleted, or
                  tainted out-of-service. A committed source may then thaw.
                type: boolean
              targetPod:
                description: TargetPod is the replacement's name.
                type: string
              targetPodUID:
                description: TargetPodUID is the replacement's.
                type: string
              workload:
                description: Workload is what the pod belongs to.
                properties:
                  apiVersion:
                    type: string
                  kind:
                    type: string
                  name:
                    type: string
                  podUID:
                    description: PodUID is that of the pod which had the name when
                      the migration began.
                    type: string
                  uid:
                    description: UID is empty for a pod without a controller.
                    type: string
                required:
                - apiVersion
                - kind
                - name
                - podUID
                type: object
            type: object
        required:
        - spec
        type: object
    selectableFields:
    - jsonPath: .spec.podName
    - jsonPath: .status.phase
    - jsonPath: .status.sourceNode
    - jsonPath: .status.targetNode
    served: true
    storage: true
    subresources:
      scale:
        specReplicasPath: .spec.scale
        statusReplicasPath: .status.scale
      status: {}
