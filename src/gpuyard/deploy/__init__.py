"""Installing the agent and the queue on a cluster, and connecting its administrator."""
