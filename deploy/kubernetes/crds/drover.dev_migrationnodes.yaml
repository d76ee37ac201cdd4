---
apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata:
  annotations:
    controller-gen.kubebuilder.io/version: v0.23.0
  name: migrationnodes.drover.dev
spec:
  group: drover.dev
  names:
    kind: MigrationNode
    listKind: MigrationNodeList
    plural: migrationnodes
    singular: migrationnode
  scope: Cluster
  versions:
  - additionalPrinterColumns:
    - jsonPath: .status.conditions[?(@.type=="Ready")].status
      name: Ready
      type: string
    - jsonPath: .status.address
      name: Address
      type: string
    - jsonPath: .status.agentVersion
      name: Agent
      type: string
    - jsonPath: .status.criuVersion
      name: CRIU
      type: string
    - jsonPath: .status.kernelVersion
      name: Kernel
      type: string
    - jsonPath: .metadata.creationTimestamp
      name: Age
      type: date
    - jsonPath: .status.conditions[?(@.type=="Ready")].message
      name: Message
      priority: 1
      type: string
    name: v1alpha1
    schema:
      openAPIV3Schema:
        description: |-
          MigrationNode is what a node's agent publishes about it. It has the node's
          name, and only that node may write it.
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
            description: MigrationNodeStatus describes a node and its agent.
            properties:
              address:
                description: Address is the host and port at which other agents reach
                  this one.
                type: string
              agentVersion:
                type: string
              architecture:
                description: Architecture is named as in Go, such as amd64.
                type: string
              cgroupVersion:
                description: CgroupVersion is 1 or 2.
                format: int32
                type: integer
              conditions:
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
              cpuFeatures:
                description: CPUFeatures are the instruction set extensions that a
                  program can use, sorted.
                items:
                  type: string
                type: array
                x-kubernetes-list-type: atomic
              criuVersion:
                description: CRIUVersion is MAJOR.MINOR.PATCH.
                type: string
              features:
                description: Features names what this node can do, and not every node
                  can.
                items:
                  description: Feature is something that only some nodes can do.
                  type: string
                type: array
                x-kubernetes-list-type: atomic
              freeDiskBytes:
                description: |-
                  FreeDiskBytes is the room for staged state, above the kubelet's eviction threshold. It is republished when it has
                  changed by a tenth, and checked again before any state is sent.
                format: int64
                type: integer
              freeMemoryBytes:
                description: FreeMemoryBytes is the memory available above that threshold,
                  kept up in the same way.
                format: int64
                type: integer
              hostLocalNetwork:
                description: |-
                  HostLocalNetwork is the name under which the IPAM plugin host-local keeps the node's leases in its usual folder.
                  A node that has no CNI configuration yet reserves kept addresses under the same.
                pattern: ^[a-zA-Z0-9][a-zA-Z0-9_.-]*$
                type: string
              kernelVersion:
                description: KernelVersion is the kernel's release, as uname prints
                  it.
                type: string
              limits:
                description: Limits are the agent's settings. One that is absent or
                  0 is no limit.
                properties:
                  bandwidth:
                    description: Bandwidth is what the node sends in pre-copy and
                      to the store, in bytes a second.
                    format: int64
                    type: integer
                  incoming:
                    description: Incoming is how many pods may move to the node at
                      once.
                    format: int32
                    type: integer
                  outgoing:
                    description: Outgoing is how many pods may move from the node
                      at once.
                    format: int32
                    type: integer
                  stagingBytes:
                    description: StagingBytes is the space that the arriving pods
                      may take together.
                    format: int64
                    type: integer
                  standbyBandwidth:
                    description: StandbyBandwidth is the part of Bandwidth which feeds
                      standbys.
                    format: int64
                    type: integer
                type: object
              networks:
                description: |-
                  Networks are the prefixes that hold the addresses of the node and its pods.
                  Other agents ask this one about connections with them.
                items:
                  type: string
                type: array
                x-kubernetes-list-type: atomic
              pageSize:
                format: int32
                type: integer
              possibleCPUs:
                description: PossibleCPUs is above the number of any CPU that the
                  node can have.
                format: int32
                type: integer
              prepared:
                description: Prepared asks the controller to remove the Node's taint
                  drover.dev/not-ready.
                type: boolean
              protocol:
                description: 'Protocol says which agents this one can talk to: those
                  with the same.'
                properties:
                  version:
                    format: int32
                    type: integer
                required:
                - version
                type: object
              publicKey:
                description: PublicKey is the agent's Ed25519 key. Peers accept no
                  other.
                format: byte
                type: string
              sealingKey:
                description: SealingKey is the X25519 key to which the keys of snapshots
                  are sealed for it.
                format: byte
                type: string
              securityModule:
                description: SecurityModule is SELinux, AppArmor or None.
                type: string
              sveVectorBytes:
                description: SVEVectorBytes is the length of the SVE registers that
                  a program gets on arm64.
                format: int32
                type: integer
              tracking:
                description: 'Tracking is the way to find written pages that passed
                  the self-test: the best, unless the agent''s --tracking names one.'
                type: string
              xsaveBytes:
                description: XSaveBytes is the size of the area in which an amd64
                  CPU saves its registers.
                format: int32
                type: integer
            required:
            - address
            - publicKey
            type: object
        type: object
    served: true
    storage: true
    subresources: {}
