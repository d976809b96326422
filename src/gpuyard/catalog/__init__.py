"""Facts about GPU models, kept as data files."""
