{{- $metrics := .Values.metrics | default dict }}
{{- $labels := merge (dict "app.kubernetes.io/name" "drover-metrics") ($metrics.labels | default dict) }}
{{- if or $metrics.service $metrics.serviceMonitor }}
apiVersion: v1
kind: Service
metadata:
  name: drover-metrics
  namespace: drover-system
  labels: {{ toJson $labels }}
spec:
  selector:
    app.kubernetes.io/name: drover-controller
  ports:
    - {name: metrics, port: 8080, targetPort: metrics}
{{- end }}
{{- if $metrics.serviceMonitor }}
---
apiVersion: monitoring.coreos.com/v1
kind: ServiceMonitor
metadata:
  name: drover
  namespace: drover-system
  labels: {{ toJson $labels }}
spec:
  selector:
    matchLabels:
      app.kubernetes.io/name: drover-metrics
  endpoints:
    # The label namespace is that of the pod which moved, not the controller's.
    - {port: metrics, honorLabels: true}
{{- end }}
