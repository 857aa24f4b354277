"""The Ray executor: a driver in a helper process of the daemon's, and one actor on each node.

Jobs and results cross Ray as opaque frames, so whatever Ray unpickles never reaches the daemon.
"""
