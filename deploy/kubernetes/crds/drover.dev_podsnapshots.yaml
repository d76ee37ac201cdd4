---
apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata:
  annotations:
    controller-gen.kubebuilder.io/version: v0.23.0
  name: podsnapshots.drover.dev
spec:
  group: drover.dev
  names:
    kind: PodSnapshot
    listKind: PodSnapshotList
    plural: podsnapshots
    singular: podsnapshot
  scope: Namespaced
  versions:
  - additionalPrinterColumns:
    - jsonPath: .spec.podName
      name: Pod
      type: string
    - jsonPath: .status.ready
      name: Ready
      type: boolean
    - jsonPath: .spec.suspension
      name: Suspension
      type: boolean
    - jsonPath: .status.bytes
      name: Bytes
      type: integer
    - jsonPath: .status.uploadedBytes
      name: Uploaded
      type: integer
    - jsonPath: .metadata.creationTimestamp
      name: Age
      type: date
    name: v1alpha1
    schema:
      openAPIV3Schema:
        description: |-
          PodSnapshot is a pod's state in the store. A PodMigration with spec.store makes it, and only the controller
          writes it. Deleting it frees what no other snapshot needs, once no PodMigration uses it.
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
            description: PodSnapshotSpec says whose state it is, and what a restore
              of it needs.
            properties:
              controllerUID:
                description: ControllerUID is that of the pod's controller, if it
                  had one.
                type: string
              id:
                description: ID names it in the store. Its key follows from this,
                  the namespace and the pod.
                type: string
              needs:
                description: Needs is what a node must have in order to restore it.
                properties:
                  architecture:
                    type: string
                  cgroupVersion:
                    format: int32
                    type: integer
                  fileBytes:
                    format: int64
                    type: integer
                  memoryBytes:
                    format: int64
                    type: integer
                  pageSize:
                    format: int32
                    type: integer
                  reliances:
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
                  securityModule:
                    description: SecurityModule is what labels a node's processes.
                    type: string
                required:
                - architecture
                - cgroupVersion
                - fileBytes
                - memoryBytes
                - pageSize
                type: object
              node:
                description: Node is where the pod ran.
                type: string
              podName:
                description: PodName is that of the pod that was stored.
                type: string
              podUID:
                description: PodUID is that pod's.
                type: string
              suspension:
                description: Suspension means that the pod was ended. The snapshot
                  is deleted when that resumes.
                type: boolean
            required:
            - id
            - needs
            - node
            - podName
            - podUID
            type: object
            x-kubernetes-validations:
            - message: the spec is immutable
              rule: self == oldSelf
          status:
            description: PodSnapshotStatus says how far it has come.
            properties:
              bytes:
                description: Bytes is the size of the pod's state, before compression.
                format: int64
                type: integer
              ready:
                description: Ready means that it is whole, and can be restored.
                type: boolean
              template:
                description: Template is the UID of the ControllerRevision that holds
                  the pod's spec.
                type: string
              uploadedBytes:
                description: UploadedBytes is what this snapshot has added to the
                  store.
                format: int64
                type: integer
            type: object
        required:
        - spec
        type: object
    selectableFields:
    - jsonPath: .spec.podName
    - jsonPath: .spec.podUID
    served: true
    storage: true
    subresources: {}
