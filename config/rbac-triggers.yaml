# What triggers need beyond rbac.yaml. Leave out the rules that yours do not use.

apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata: {name: doorman-triggers}
rules:
# For expressions that name `pods` or `services`. Either needs both, to match one to the other.
- apiGroups: [""]
  resources: [pods, services]
  verbs: [list, watch]
# For `scale`. Add resourceNames to narrow it.
- apiGroups: [apps]
  resources: [deployments/scale, statefulsets/scale]
  verbs: [get, update]
# For a webhook at NAME.NAMESPACE.svc, add `create` on that Service's `services/proxy`.
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata: {name: doorman-triggers}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: doorman-triggers}
subjects:
- {kind: ServiceAccount, name: doorman, namespace: kube-system}
