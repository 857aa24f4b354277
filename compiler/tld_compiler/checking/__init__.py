"""Checks a lowered kernel, whichever frontend it came from."""
