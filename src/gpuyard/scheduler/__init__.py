"""Which job runs where, as pure functions."""
