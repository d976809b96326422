"""Forming a Kubernetes cluster from hosts with kubeadm, changing its members, and taking it down."""
