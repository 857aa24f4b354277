"""The commands that run a kernel."""
