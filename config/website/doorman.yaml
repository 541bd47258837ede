# Doorman's half of the Website example: it makes each Website's objects, and serves its Service.
services:
  addresses: [192.0.2.16/28]

composites:
- parentResource: {apiVersion: doorman.internal/v1, resource: websites}
  childResources:
  - {apiVersion: apps/v1, resource: deployments, updateStrategy: {method: InPlace}}
  - {apiVersion: v1, resource: services, updateStrategy: {method: InPlace}}
  - {apiVersion: networking.k8s.io/v1, resource: ingresses, updateStrategy: {method: InPlace}}
  generateSelector: true
  hooks:
    sync:
      webhook: {url: "http://webhook.website-system.svc/sync"}
