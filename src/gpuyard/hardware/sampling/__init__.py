"""Reads how hard GPUs work, often and cheaply, and works out each holder's part of that."""
