"""Pure choices from the catalog: the driver for a set of GPUs, and where MIG instances go."""
