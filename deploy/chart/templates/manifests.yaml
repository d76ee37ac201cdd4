{{- /* `make dist` copies deploy/kubernetes and deploy/installer into manifests/, so they are the one source. */}}
{{- range $path, $_ := .Files.Glob "manifests/**.yaml" }}
{{- range regexSplit "(?m)^---\\s*$" ($.Files.Get $path) -1 }}
  {{- $object := fromYaml . }}
  {{- with $object.Error }}{{ fail (printf "%s: %s" $path .) }}{{ end }}
  {{- $id := printf "%s/%s" $object.kind (dig "metadata" "name" "" $object) }}
  {{- $wanted := $object.kind }}
  {{- if eq $id "Deployment/drover-controller" }}
    {{- include "drover.workload" (dict "root" $ "object" $object "values" $.Values.controller) }}
    {{- if dig "store" "url" "" $.Values.AsMap }}{{ include "drover.store" (dict "object" $object "values" $.Values.store) }}{{ end }}
  {{- else if eq $id "DaemonSet/drover-installer" }}
    {{- include "drover.workload" (dict "root" $ "object" $object "values" $.Values.installer) }}
    {{- $wanted = $.Values.installer.enabled }}
  {{- else if hasSuffix "/drover-kubelet-checkpoint" $id }}
    {{- $wanted = $.Values.kubeletCheckpoint }}
  {{- else if eq $id (print "Namespace/" $.Release.Namespace) }}
    {{- $wanted = false }}
  {{- else if hasPrefix "CustomResourceDefinition/" $id }}
    {{- /* Deleting a PodMigration that no controller finishes could take the only live copy of its pod along. */}}
    {{- $_ := mergeOverwrite $object.metadata (dict "annotations" (dict "helm.sh/resource-policy" "keep")) }}
  {{- end }}
  {{- if $wanted }}
---
{{ toYaml $object }}
  {{- end }}
{{- end }}
{{- end }}
