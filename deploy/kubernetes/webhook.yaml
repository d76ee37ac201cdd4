apiVersion: v1
kind: Service
metadata:
  name: drover-controller
  namespace: drover-system
spec:
  selector:
    app.kubernetes.io/name: drover-controller
  ports:
    - {name: webhook, port: 443, targetPort: webhook}
---
# The controller fills in the caBundle. While it is down, evictions go ahead as without Drover.
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingWebhookConfiguration
metadata:
  name: drover
webhooks:
  - name: evictions.drover.dev
    admissionReviewVersions: [v1]
    failurePolicy: Ignore
    sideEffects: NoneOnDryRun
    timeoutSeconds: 10
    clientConfig:
      service: {namespace: drover-system, name: drover-controller, path: /evictions}
    rules:
      - apiGroups: [""]
        apiVersions: [v1]
        operations: [CREATE]
        resources: [pods/eviction]
    matchConditions:
      - name: not-by-the-controller
        expression: request.userInfo.username != 'system:serviceaccount:drover-system:drover-controller'
