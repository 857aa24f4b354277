"""This package has the toolchain server, and the workers that it forks to run jobs."""
