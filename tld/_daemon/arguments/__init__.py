"""Decides which arguments each kernel is built with."""
