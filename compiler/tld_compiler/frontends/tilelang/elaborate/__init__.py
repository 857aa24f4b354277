"""Runs a kernel's Python, to get its TIR."""
