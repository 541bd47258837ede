# The cluster's half of the Website example: kubectl apply -k config/website
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources: [crd.yaml, rbac.yaml, webhook.yaml]
configMapGenerator:
- {name: webhook, namespace: website-system, files: [webhook.py]}
