apiVersion: v2
name: drover
description: Live migration of Kubernetes pods
type: application
version: "${VERSION}"
appVersion: "${VERSION}"
kubeVersion: ">=1.32.0-0"
annotations:
  licenses: Apache-2.0
