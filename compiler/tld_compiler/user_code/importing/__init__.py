"""Imports the user's modules, and works out which kernels each top-level statement can affect.

`imports` finds modules and reads their bytes, `code_cache` keeps their compiled code, and `module`
runs that code one top-level statement at a time.

Two analyses say what a statement can affect, and neither can do the other's job:

- `reach` and `taint` work *after* a statement has run, from its bytecode and live objects. They see
  through aliases and into other modules, err only towards "affected", and decide what is served.
- `statements` works from names alone, *before* anything has run, which is when the editor must
  choose the statements to leave out. It also covers code that an import never runs, such as the
  `__main__` block. It is a heuristic, and never decides what is served.
"""
