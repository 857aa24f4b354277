"""Finds arguments that nobody has stated."""
