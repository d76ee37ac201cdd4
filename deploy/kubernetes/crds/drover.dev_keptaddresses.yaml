---
apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata:
  annotations:
    controller-gen.kubebuilder.io/version: v0.23.0
  name: keptaddresses.drover.dev
spec:
  group: drover.dev
  names:
    kind: KeptAddress
    listKind: KeptAddressList
    plural: keptaddresses
    singular: keptaddress
  scope: Namespaced
  versions:
  - additionalPrinterColumns:
    - jsonPath: .metadata.ownerReferences[0].name
      name: Pod
      type: string
    - jsonPath: .spec.to
      name: To
      type: string
    - jsonPath: .spec.node
      name: Node
      type: string
    - jsonPath: .spec.until
      name: Until
      type: string
    - jsonPath: .metadata.creationTimestamp
      name: Age
      type: date
    name: v1alpha1
    schema:
      openAPIV3Schema:
        description: |-
          KeptAddress is an earlier address of a moved pod. Every agent translates it to the present one, and no other pod is
          given either. Only the controller writes it, and it is deleted with its pod.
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
            description: KeptAddressSpec says where an address leads.
            properties:
              address:
                description: Address is the one that is kept.
                type: string
              formerPodUID:
                description: FormerPodUID is the pod that the CNI gave it to.
                type: string
              node:
                type: string
              passing:
                description: 'Passing means that the program never knew the address,
                  which is kept only for a while after the move: Until then.'
                type: boolean
              podUID:
                description: PodUID is the pod that has the program now, or had it
                  last.
                type: string
              to:
                description: To is that pod's address, and Node its node. Both are
                  empty while the program runs nowhere.
                type: string
              until:
                format: date-time
                type: string
            required:
            - address
            - formerPodUID
            - podUID
            type: object
        required:
        - spec
        type: object
    selectableFields:
    - jsonPath: .spec.podUID
    served: true
    storage: true
    subresources: {}
