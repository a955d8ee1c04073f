"""The Kubernetes scheduler."""
