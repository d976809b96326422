"""cluster.toml: its shape, its rules, and problems with the line that they are on."""
