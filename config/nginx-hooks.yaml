# For those who keep nginx: Doorman binds nothing, writes nginx's config from the cluster's nodes,
# and restarts nginx when that has changed. The pools are the default ones.

nodePools:
- name: control-plane
  proxy: false
  tcpPorts: [6443]
  nodeSelectors:
  - roles: [control-plane, master, controlplane]

- name: worker
  proxy: false
  tcpPorts: [80, 443]
  nodeSelectors:
  - roles: [worker]
    labels: "!node.kubernetes.io/exclude-from-external-load-balancers"
  - notRoles: [control-plane, master, controlplane, etcd]
    labels: "!node.kubernetes.io/exclude-from-external-load-balancers"
  backupSelectors: [{}]

templates:
- path: /etc/nginx/nginx.conf
  # With nginx on this host, this keeps a config that it would refuse from being put in place:
  # check: nginx -t -c "$DOORMAN_FILE"
  template: |
    # Doorman writes this file, and will overwrite any change.

    # Debian and Red Hat load the stream module from here. A pattern that matches nothing is fine.
    include /etc/nginx/modules-enabled/*.conf;
    include /usr/share/nginx/modules/*.conf;

    worker_processes auto;
    worker_rlimit_nofile 16384;
    events { worker_connections 8192; }

    stream {
        proxy_connect_timeout 2s;
        proxy_timeout 4h;
    {{- range .TCPPorts }}{{ if .Addresses }}{{ $port := .DestPort }}

        upstream tcp_{{ .SourcePort }} {
            least_conn;
            {{- range .Addresses }}
            server {{ . }}:{{ $port }};
            {{- end }}
        }
        server {
            listen {{ .SourcePort }};
            listen [::]:{{ .SourcePort }};
            proxy_pass tcp_{{ .SourcePort }};
        }
    {{- end }}{{ end }}
    {{- range .UDPPorts }}{{ if .Addresses }}{{ $port := .DestPort }}

        upstream udp_{{ .SourcePort }} {
            least_conn;
            {{- range .Addresses }}
            server {{ . }}:{{ $port }};
            {{- end }}
        }
        server {
            listen {{ .SourcePort }} udp;
            listen [::]:{{ .SourcePort }} udp;
            proxy_timeout 60s;
            proxy_pass udp_{{ .SourcePort }};
        }
    {{- end }}{{ end }}
    }

commands:
- firstOf:
  - systemctl restart nginx
  - docker restart nginx
  - service nginx restart
  - kill -s HUP $(cat /etc/nginx/logs/nginx.pid)
