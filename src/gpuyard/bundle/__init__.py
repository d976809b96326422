"""All that `up` puts on the hosts: programs, images and packages, from upstream or from a bundle file."""
