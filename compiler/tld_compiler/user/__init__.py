"""Runs the user's Python in a worker, and keeps track of all that it looks at."""
