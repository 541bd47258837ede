# What the Website composite needs beyond ../rbac.yaml and ../rbac-services.yaml.
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: doorman-websites
rules:
- apiGroups: [doorman.internal]
  resources: [websites]
  verbs: [list, watch]
# Some clusters ask for `finalizers` of whoever makes a Website an owner.
- apiGroups: [doorman.internal]
  resources: [websites/status, websites/finalizers]
  verbs: [update]
- apiGroups: [apps]
  resources: [deployments]
  verbs: [list, watch, create, patch, delete]
- apiGroups: [""]
  resources: [services]
  verbs: [list, watch, create, patch, delete]
- apiGroups: [networking.k8s.io]
  resources: [ingresses]
  verbs: [list, watch, create, patch, delete]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: doorman-websites
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: doorman-websites}
subjects: [{kind: ServiceAccount, name: doorman, namespace: kube-system}]
---
# The webhook is reached through the API server.
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: doorman
  namespace: website-system
rules:
- apiGroups: [""]
  resources: [services/proxy]
  resourceNames: ["webhook:80"]
  verbs: [create]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  name: doorman
  namespace: website-system
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: doorman}
subjects: [{kind: ServiceAccount, name: doorman, namespace: kube-system}]
