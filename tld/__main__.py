"""Runs the `tld` command, for `python -m tld`."""

from tld._cli import main

main(prog_name="tld")
