"""Walking the chain from a PCI card to a node, to find its first broken link."""
