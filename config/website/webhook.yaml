# Runs webhook.py in the cluster.
apiVersion: v1
kind: Namespace
metadata:
  name: website-system
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: webhook
  namespace: website-system
spec:
  selector: {matchLabels: {app: webhook}}
  template:
    metadata: {labels: {app: webhook}}
    spec:
      automountServiceAccountToken: false
      securityContext: {runAsNonRoot: true, runAsUser: 65534}
      containers:
      - name: webhook
        image: python:3.13-alpine
        command: [python3, /code/webhook.py, 0.0.0.0, "8080"]
        readinessProbe: {tcpSocket: {port: 8080}}
        volumeMounts: [{name: code, mountPath: /code}]
      volumes: [{name: code, configMap: {name: webhook}}]
---
apiVersion: v1
kind: Service
metadata:
  name: webhook
  namespace: website-system
spec:
  selector: {app: webhook}
  ports: [{port: 80, targetPort: 8080}]
