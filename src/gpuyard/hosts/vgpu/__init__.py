"""NVIDIA vGPUs on a KVM host."""
