"""Repairs faulty GPUs on their own machine, and decides whose turn it is."""
