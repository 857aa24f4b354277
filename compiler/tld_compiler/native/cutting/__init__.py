"""Cuts preprocessed headers down to the declarations that a kernel can reach.

`declarations` splits the text, `index` files each declaration under the names that it declares,
`reach` follows names from the kernel, and `header_cache` keeps indexes and cuts on disk.
"""
