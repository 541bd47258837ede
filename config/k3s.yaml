# A k3s or RKE2 cluster behind one address, with the ingress controller on node ports.
#
#     doorman check --live --config config/k3s.yaml

nodePools:
- name: servers
  # 9345 is where RKE2's agents register; k3s needs only 6443.
  tcpPorts: [6443, 9345]
  nodeSelectors:
  - roles: [control-plane]
  # These serve before the cluster exists, so the first server can be set up through Doorman.
  addresses:
  - 192.0.2.11

- name: ingress
  tcpPorts:
  - {src: 80, dest: 30080}
  - {src: 443, dest: 30443}
  nodeSelectors:
  - labels: "tier=edge,!gpu"
  # Any other node, for when no edge node is left.
  backupSelectors: [{}]
