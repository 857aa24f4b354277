"""Makes up arguments for a kernel that nothing calls, so that it can still be checked.

`candidates` lists likely values for each parameter, from its name and annotation. `search` tries
the likeliest, and whenever the kernel's Python fails, changes the values that the failing lines
use. The frontend says which parameters are missing, and what its dtypes are.
"""
