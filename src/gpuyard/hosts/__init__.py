"""Preparing hosts: planning from a survey, carrying the plan out, taking it back, and finding faults."""
