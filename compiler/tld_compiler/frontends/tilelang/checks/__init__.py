"""Finds mistakes that TileLang accepts."""
