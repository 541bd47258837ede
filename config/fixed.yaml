# A plain load balancer over addresses and DNS names. It needs no cluster.

nodePools:
- name: database
  tcpPorts: [5432]
  addresses:
  - 192.0.2.21
  - {address: 192.0.2.22, weight: 2}
  # Followed by its TTL, and used only when neither of the others can be.
  - {address: "spare.example.com:6432", backup: true}

- name: dns
  addresses: [192.0.2.31, "2001:db8::31"]
  tcpPorts: [53]
  # Each query has one answer, so its session can end at once.
  udpPorts: [{src: 53, responses: 1}]

- name: syslog
  addresses: [192.0.2.41, 192.0.2.42]
  # One busy sender is spread over all collectors.
  udpPorts: [{src: 514, perDatagram: true}]
