"""A small library with the habits of large ones."""

from shelf.ops import apply

__all__ = ["apply"]
