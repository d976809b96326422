"""Offering a node's GPUs to Kubernetes."""
