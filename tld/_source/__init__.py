"""Reads kernel files without running them."""
