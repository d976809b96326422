apiVersion: v2
name: gpuyard-images
description: Serves gpuyard's image inside a cluster whose nodes can't be reached in any other way.
version: 1.0.0
