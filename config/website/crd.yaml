# A Website is a Git repository, served over HTTP.
apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata:
  name: websites.doorman.internal
spec:
  group: doorman.internal
  scope: Namespaced
  names: {kind: Website, plural: websites, singular: website}
  versions:
  - name: v1
    served: true
    storage: true
    subresources: {status: {}}
    additionalPrinterColumns:
    - {name: URL, type: string, jsonPath: .status.url}
    - {name: Ready, type: integer, jsonPath: .status.readyReplicas}
    schema:
      openAPIV3Schema:
        type: object
        required: [spec]
        properties:
          metadata:
            type: object
            properties:
              # It names a Service too.
              name: {type: string, maxLength: 63, pattern: "^[a-z]([-a-z0-9]*[a-z0-9])?$"}
          spec:
            type: object
            required: [gitRepo]
            properties:
              gitRepo: {type: string, pattern: "^https?://"}
              replicas: {type: integer, minimum: 0, default: 1}
              port: {type: integer, minimum: 1, maximum: 65535, default: 80}
              host: {type: string, description: Adds an Ingress for this host name.}
          status:
            type: object
            properties:
              url: {type: string}
              readyReplicas: {type: integer}
              observedGeneration: {type: integer}
