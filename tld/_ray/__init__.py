"""Runs jobs on Ray, with a driver in a helper process of the daemon's and an actor on each node.

Jobs and results cross Ray as opaque frames, so whatever Ray unpickles never reaches the daemon.
"""
