# Triggers over the default pools. Scaling needs rbac-triggers.yaml as well as rbac.yaml.

triggerPeriod: 30s
triggers:
- name: control-plane-spare
  description: The control plane has no spare.
  satisfied: pools["control-plane"].healthy >= 2
  enforce:
    run: logger -p daemon.crit "the control plane has no spare"
  # Without this, the triggers below would have no turn until it is satisfied.
  cooldown: 1h

- name: ingress-up
  description: Each ingress pod has over 1,000 connections.
  satisfied: >-
    pools["worker"].connections <=
    1000 * size(pods.filter(p, p.namespace == "ingress-nginx" &&
    "ingress-nginx-controller" in p.services && p.phase in ["Pending", "Running"]))
  enforce:
    scale: {deployment: ingress-nginx-controller, namespace: ingress-nginx, by: 1, max: 10}
  cooldown: 2m

- name: ingress-down
  description: Each ingress pod has under 300 connections.
  satisfied: >-
    pools["worker"].connections >=
    300 * (size(pods.filter(p, p.namespace == "ingress-nginx" &&
    "ingress-nginx-controller" in p.services && p.phase in ["Pending", "Running"])) - 2)
  enforce:
    scale: {deployment: ingress-nginx-controller, namespace: ingress-nginx, by: -1, min: 2}
  cooldown: 10m
