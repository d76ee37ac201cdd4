# The controller fills in the caBundle. While it is down, pods start as without Drover.
apiVersion: admissionregistration.k8s.io/v1
kind: MutatingWebhookConfiguration
metadata:
  name: drover
webhooks:
  # Gives the Drover runtime to new pods in namespaces with the label drover.dev/runtime=true.
  - name: opt-in.drover.dev
    admissionReviewVersions: [v1]
    failurePolicy: Ignore
    sideEffects: None
    timeoutSeconds: 5
    clientConfig:
      service: {namespace: drover-system, name: drover-controller, path: /opt-in}
    rules:
      - apiGroups: [""]
        apiVersions: [v1]
        operations: [CREATE]
        resources: [pods]
    namespaceSelector:
      matchLabels: {drover.dev/runtime: "true"}
      matchExpressions:
        - {key: kubernetes.io/metadata.name, operator: NotIn, values: [drover-system]}
    objectSelector:
      matchExpressions:
        - {key: drover.dev/runtime, operator: NotIn, values: ["false"]}
    matchConditions:
      - name: has-no-runtime-class
        expression: "!has(object.spec.runtimeClassName)"
      - name: not-for-windows
        expression: >-
          object.spec.?os.?name.orValue('') != 'windows' &&
          object.spec.?nodeSelector[?'kubernetes.io/os'].orValue('') != 'windows'
      # Such pods never move, and must start also on nodes without Drover.
      - name: not-tied-to-its-node
        expression: "!object.metadata.?ownerReferences.orValue([]).exists(owner, owner.kind in ['DaemonSet', 'Node'])"
      # The controller chooses a replacement's runtime itself.
      - name: not-a-replacement
        expression: request.userInfo.username != 'system:serviceaccount:drover-system:drover-controller'
  # Tells the descheduler and EvictionRequests that a pod moves when it is evicted.
  - name: evicters.drover.dev
    admissionReviewVersions: [v1]
    failurePolicy: Ignore
    sideEffects: None
    timeoutSeconds: 2
    clientConfig:
      service: {namespace: drover-system, name: drover-controller, path: /pods}
    rules:
      - apiGroups: [""]
        apiVersions: [v1]
        operations: [CREATE]
        resources: [pods]
    namespaceSelector:
      matchExpressions:
        - {key: kubernetes.io/metadata.name, operator: NotIn, values: [drover-system]}
    matchConditions:
      - name: may-move
        expression: >-
          object.spec.?runtimeClassName.orValue('') == 'drover' ||
          object.metadata.?labels.orValue({}).exists(key, key in ['drover.dev/on-eviction', 'drover.dev/leader-group'])
      # A replacement has what its pod had.
      - name: not-a-replacement
        expression: request.userInfo.username != 'system:serviceaccount:drover-system:drover-controller'
  # Notes who has asked for a move or a drain.
  - name: requesters.drover.dev
    admissionReviewVersions: [v1]
    failurePolicy: Ignore
    sideEffects: None
    timeoutSeconds: 2
    clientConfig:
      service: {namespace: drover-system, name: drover-controller, path: /requesters}
    rules:
      - apiGroups: [drover.dev]
        apiVersions: ["*"]
        operations: [CREATE]
        resources: [podmigrations, nodedrains]
    matchConditions:
      # The controller names those on whose behalf it asks.
      - name: not-by-the-controller
        expression: request.userInfo.username != 'system:serviceaccount:drover-system:drover-controller'
