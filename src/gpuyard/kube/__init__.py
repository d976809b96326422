"""The Kubernetes client and the names of labels and resources."""
