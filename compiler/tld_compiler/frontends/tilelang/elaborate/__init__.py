"""Runs a TileLang kernel's Python, to get its TIR.

`kernels` does that for each style of kernel, with `wrappers` for libraries' own decorators and
`factories` for functions that compile kernels themselves. Nothing is really compiled: user code
gets `stand_ins`. `python_checks`, `typos` and `advice` report mistakes in the Python itself.
"""
