# Several pools behind one port, chosen by the name in each client's TLS hello. Doorman does not
# decrypt, so it needs no certificate.

accessLog: {path: stdout, format: json}

nodePools:
- name: api
  addresses: [192.0.2.11, 192.0.2.12]
  tcpPorts: [{src: 443, dest: 6443, serverNames: [api.example.com]}]

- name: apps
  addresses: [192.0.2.21, 192.0.2.22]
  # An exact name, like the one above, wins over a wildcard.
  tcpPorts: [{src: 443, dest: 30443, serverNames: ["*.example.com"]}]
  # Tells these backends each client's address. They must be set to expect it.
  proxyProtocol: v2

- name: acme
  addresses: [192.0.2.31]
  # The same names, but only for clients that offer this protocol.
  tcpPorts: [{src: 443, serverNames: ["*.example.com"], alpn: [acme-tls/1]}]

- name: fallback
  addresses: [192.0.2.41]
  # With no `serverNames`, it takes everyone else. Without such an entry they would be closed.
  tcpPorts: [443]

# To decrypt instead, give every entry of a port its certificate:
#
# - name: database
#   addresses: [192.0.2.51]
#   tcpPorts:
#   - src: 6380
#     dest: 6379
#     tls: {certificate: db.crt, key: db.key, clientCa: clients.crt}
