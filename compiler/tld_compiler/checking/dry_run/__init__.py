"""Runs a lowered kernel's addresses and synchronization with no GPU, to find the bugs that compile.

`runner.py` is the way in. Nothing here imports a compiler: a kernel arrives as a JSON graph.
"""
