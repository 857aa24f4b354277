"""Finds the statement over which a lowering fails."""
