"""Makes TileLang's own lowering faster, by standing in for functions that its libraries call.

`prover.cc` stands in for Z3, and `layouts.cc` for the functions of a layout.
"""
