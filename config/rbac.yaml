# The least that Doorman needs in a cluster: an account that can read Nodes.
#
#   kubectl apply -f config/rbac.yaml
#   kubectl --namespace kube-system create token doorman --duration 24h
#
# Put the token in the kubeconfig that Doorman reads. A pod needs no token, only
# `serviceAccountName: doorman`.
apiVersion: v1
kind: ServiceAccount
metadata:
  name: doorman
  namespace: kube-system
---
# Nodes belong to no namespace, so a Role cannot grant them.
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: doorman
rules:
- apiGroups: [""]
  resources: [nodes]
  verbs: [list, watch] # Doorman never asks for a node by name, so it needs no `get`.
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: doorman
roleRef:
  apiGroup: rbac.authorization.k8s.io
  kind: ClusterRole
  name: doorman
subjects:
- kind: ServiceAccount
  name: doorman
  namespace: kube-system
