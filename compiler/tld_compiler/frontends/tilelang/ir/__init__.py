"""Reads TIR, and packs it for other processes."""
