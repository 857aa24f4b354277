"""Runs jobs: in forks of a toolchain server, or on Ray."""
