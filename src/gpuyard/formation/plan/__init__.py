"""The steps that make a host a node. They join the steps of `hosts.plan` in one plan."""
