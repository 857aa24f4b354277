"""Runs a built kernel on made-up inputs, to time it and to compare it with a reference."""
