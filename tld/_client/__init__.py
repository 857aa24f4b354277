"""Connects to the daemon, and loads and calls the kernels that it builds."""
