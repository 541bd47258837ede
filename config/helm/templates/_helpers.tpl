{{- define "doorman.selector" -}}
app.kubernetes.io/name: doorman
app.kubernetes.io/instance: {{ .Release.Name | quote }}
{{- end }}

{{/* The config, with the Lease and the ConfigMaps in the release's namespace unless it says otherwise. */}}
{{- define "doorman.config" -}}
{{- $config := deepCopy .Values.config }}
{{- if or $config.services $config.composites (hasKey $config "portService") (hasKey $config "leaderElection") }}
{{- $ours := dict "name" .Release.Name "namespace" .Release.Namespace }}
{{- $_ := set $config "leaderElection" (merge ($config.leaderElection | default dict) $ours) }}
{{- end }}
{{- toYaml $config }}
{{- end }}

{{/* A role and its binding to the account: in `namespace`, or without one for the whole cluster. */}}
{{- define "doorman.grant" -}}
{{- $kind := ternary "ClusterRole" "Role" (empty .namespace) }}
{{- $metadata := dict "name" (printf "%s:%s:%s" .release.Namespace .release.Name .name) }}
{{- with .namespace }}{{ $_ := set $metadata "namespace" . }}{{ end }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: {{ $kind }}
metadata: {{ toJson $metadata }}
rules: {{ toJson .rules }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: {{ $kind }}Binding
metadata: {{ toJson $metadata }}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: {{ $kind }}, name: {{ quote $metadata.name }}}
subjects:
- {kind: ServiceAccount, name: {{ quote .release.Name }}, namespace: {{ quote .release.Namespace }}}
{{- end }}
