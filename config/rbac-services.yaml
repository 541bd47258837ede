# What the account of rbac.yaml needs besides, once `services` or `portService` is set.
#
#   kubectl apply -f config/rbac.yaml -f config/rbac-services.yaml
#
# The Role below is for the default `leaderElection: {namespace: kube-system, name: doorman}`.
# If you change either, change the Role's and its binding's namespace, or the resourceNames.
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: doorman-services
rules:
# Patches set the finalizer and the doorman.internal/ annotations.
- apiGroups: [""]
  resources: [services]
  verbs: [list, watch, patch]
- apiGroups: [networking.k8s.io]
  resources: [ingresses]
  verbs: [list, watch, patch]
# The addresses and ports that `kubectl get` shows.
- apiGroups: [""]
  resources: [services/status]
  verbs: [patch]
- apiGroups: [networking.k8s.io]
  resources: [ingresses/status]
  verbs: [patch]
# For traffic that goes straight to pods.
- apiGroups: [discovery.k8s.io]
  resources: [endpointslices]
  verbs: [list, watch]
# The explanations in `kubectl describe`.
- apiGroups: [""]
  resources: [events]
  verbs: [create]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: doorman-services
roleRef:
  apiGroup: rbac.authorization.k8s.io
  kind: ClusterRole
  name: doorman-services
subjects:
- kind: ServiceAccount
  name: doorman
  namespace: kube-system
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: doorman-services
  namespace: kube-system
rules:
# The election.
- apiGroups: [coordination.k8s.io]
  resources: [leases]
  resourceNames: [doorman]
  verbs: [get, update]
# The reservations of Ingress hosts, and of the ports that /getport has given out.
- apiGroups: [""]
  resources: [configmaps]
  resourceNames: [doorman-hosts, doorman-ports]
  verbs: [get, list, watch, update]
# Kubernetes cannot restrict `create` by name.
- apiGroups: [coordination.k8s.io]
  resources: [leases]
  verbs: [create]
- apiGroups: [""]
  resources: [configmaps]
  verbs: [create]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  name: doorman-services
  namespace: kube-system
roleRef:
  apiGroup: rbac.authorization.k8s.io
  kind: Role
  name: doorman-services
subjects:
- kind: ServiceAccount
  name: doorman
  namespace: kube-system
