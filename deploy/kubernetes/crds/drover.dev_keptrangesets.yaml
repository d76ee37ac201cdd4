---
apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata:
  annotations:
    controller-gen.kubebuilder.io/version: v0.23.0
  name: keptrangesets.drover.dev
spec:
  group: drover.dev
  names:
    kind: KeptRangeSet
    listKind: KeptRangeSetList
    plural: keptrangesets
    singular: keptrangeset
  scope: Cluster
  versions:
  - name: v1alpha1
    schema:
      openAPIV3Schema:
        description: KeptRangeSet sums up the KeptAddresses for the admission policy
          that keeps them from new nodes. Only the controller writes it.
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
          ranges:
            description: Ranges has a /26 or a /112 around each kept address.
            items:
              type: string
            type: array
            x-kubernetes-list-type: atomic
        type: object
    served: true
    storage: true
