"""Holds the commands that run a kernel: `tld bench` and `tld profile`."""
