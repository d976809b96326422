"""The `gpuyard` command: parse arguments, call the layers below, print."""
