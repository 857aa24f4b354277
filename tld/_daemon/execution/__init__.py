"""This layer runs jobs, in forks of a toolchain server or on Ray."""
