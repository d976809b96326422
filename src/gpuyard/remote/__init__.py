"""Reaching hosts, and surveying them: a snapshot with what `plan` and `doctor` need besides the GPUs."""
