"""Saved `lspci` output, in any of its forms."""
