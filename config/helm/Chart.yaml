apiVersion: v2
name: doorman
description: A layer-4 load balancer for the edge of a Kubernetes cluster
version: 0.1.0
appVersion: 0.1.0
