"""The job queue: its store, its dispatcher and the runner for this machine."""
