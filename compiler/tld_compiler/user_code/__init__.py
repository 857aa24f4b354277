"""Runs the Python of users in a worker, and keeps track of all that it reads."""
