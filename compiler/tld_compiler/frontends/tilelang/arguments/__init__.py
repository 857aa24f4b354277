"""The TileLang side of finding arguments that nobody has stated.

The rehearsal and the search for a guess are in `user_code`. These modules connect them to
TileLang's jit functions, compiles and types.
"""
