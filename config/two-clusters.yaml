# Two clusters behind one host, each on an address of its own.

kubernetes:
  # `prod-spare` has the same CA as `prod`, so it is a second way to the same cluster.
  contexts: [prod, prod-spare, staging]

admin:
  address: 127.0.0.1:9190
# /metrics alone, on every address, for a Prometheus elsewhere.
metrics:
  port: 9191

nodePools:
- name: prod
  cluster: {context: prod}
  nodeSelectors:
  - labels:
      matchLabels: {tier: edge}
      matchExpressions:
      - {key: topology.kubernetes.io/zone, operator: In, values: [a, b]}
    fields:
    - {key: metadata.name, value: w3, negate: true}
  # A client keeps to one node, on every port.
  balance: sourceHash
  tcpPorts:
  - {src: 443, dest: 30443, address: 192.0.2.1}
  udpPorts:
  - {src: 443, dest: 30443, address: 192.0.2.1}

- name: staging
  cluster: {context: staging}
  nodeSelectors: [{}]
  addressType: ExternalIP
  tcpPorts:
  - {src: 443, dest: 30443, address: 192.0.2.2}
  - {src: 30000-30100, address: 192.0.2.2}
