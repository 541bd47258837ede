apiVersion: v1
kind: ConfigMap
metadata:
  name: {{ quote .Release.Name }}
  namespace: {{ quote .Release.Namespace }}
data:
  doorman.yaml: |
    {{- include "doorman.config" . | nindent 4 }}
