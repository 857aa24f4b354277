"""Runs a file's own driver code, to see what it calls its kernels with.

The code was written for a real GPU and will fail here in many ways: a check of made-up results, a
reference library that is not installed. So it is rewritten to step over a statement that fails.
"""
