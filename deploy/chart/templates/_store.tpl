{{/* Gives .object, the controller's Deployment, the snapshot store in .values. */}}
{{- define "drover.store" }}
  {{- $pod := .object.spec.template.spec }}
  {{- $main := first $pod.containers }}
  {{- $url := trim .values.url }}
  {{- $_ := set $main "args" (prepend ($main.args | default list) (printf "--snapshot-store=%s" (replace "$" "$$" $url))) }}
  {{- with .values.secret }}{{ $_ := set $main "envFrom" (list (dict "secretRef" (dict "name" .))) }}{{ end }}
  {{- if hasPrefix "file:" $url }}
    {{- if not .values.volume }}{{ fail "store.volume must name the volume that has the folder of store.url" }}{{ end }}
    {{- $_ := set $pod "volumes" (list (merge (dict "name" "store") .values.volume)) }}
    {{- $_ := set $main "volumeMounts" (list (dict "name" "store" "mountPath" (urlParse $url).path)) }}
    {{- /* The agents write as root, and the controller deletes what they have written. */}}
    {{- $_ := set $pod.securityContext "runAsNonRoot" false }}
    {{- $_ := set $pod.securityContext "runAsUser" 0 }}
  {{- end }}
{{- end }}
