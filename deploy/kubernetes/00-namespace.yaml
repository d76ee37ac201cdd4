apiVersion: v1
kind: Namespace
metadata:
  name: drover-system
  labels:
    # For the installer.
    pod-security.kubernetes.io/enforce: privileged
