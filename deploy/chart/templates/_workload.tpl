{{/* Applies .values, a workload's part of the values, to .object, whose first container gets the settings. */}}
{{- define "drover.workload" }}
  {{- $pod := .object.spec.template }}
  {{- $containers := concat ($pod.spec.initContainers | default list) $pod.spec.containers }}
  {{- $main := first $containers }}
  {{- $all := .root.Values }}
  {{- $image := printf "%s/%s:%s" $all.registry .object.metadata.name ($all.tag | default .root.Chart.AppVersion) }}
  {{- range $containers }}{{ $_ := set . "image" $image }}{{ end }}
  {{- range $name, $value := .values.settings }}
    {{- /* A large number would be printed with an exponent, and Kubernetes expands $(NAME). */}}
    {{- $text := kindIs "string" $value | ternary (toString $value) (toJson $value) | replace "$" "$$" }}
    {{- $_ := set $main "args" (append ($main.args | default list) (printf "--%s=%s" $name $text)) }}
  {{- end }}
  {{- with .values.replicas }}{{ $_ := set $.object.spec "replicas" . }}{{ end }}
  {{- with .values.resources }}{{ $_ := set $main "resources" . }}{{ end }}
  {{- with .values.nodeSelector }}{{ $_ := set $pod.spec "nodeSelector" . }}{{ end }}
  {{- with .values.tolerations }}{{ $_ := set $pod.spec "tolerations" . }}{{ end }}
  {{- with .values.podAnnotations }}{{ $_ := set $pod.metadata "annotations" (merge (deepCopy .) ($pod.metadata.annotations | default dict)) }}{{ end }}
  {{- with $all.imagePullSecrets }}{{ $_ := set $pod.spec "imagePullSecrets" . }}{{ end }}
{{- end }}
