# What Doorman does with no config file. These pools also stand in when a file has no `nodePools`.
#
# A node has a role when it has the label node-role.kubernetes.io/ROLE, with any value but "false".

nodePools:
- name: control-plane
  tcpPorts: [6443]
  nodeSelectors:
  - roles: [control-plane, master, controlplane]

- name: worker
  tcpPorts: [80, 443]
  nodeSelectors:
  - roles: [worker]
    labels: "!node.kubernetes.io/exclude-from-external-load-balancers"
  # kubeadm, k3s, Talos and kind give their workers no role.
  - notRoles: [control-plane, master, controlplane, etcd]
    labels: "!node.kubernetes.io/exclude-from-external-load-balancers"
  # Every other node is a backup, which covers one-node clusters and k3s servers.
  backupSelectors:
  - {}
