"""Lets lowering finish before the device compiler has run.

TVM serializes a CUDA module with its binary inside. Lowering gives it a placeholder for a binary,
and the linker later puts the real one in its place.
"""

import struct

from tld._protocol.jobs import Embedding

PLACEHOLDER = b"\x7fELF tld: the device binary goes here"
BARE = Embedding(b"", b"", [])  # the binary alone, for host code that loads it by itself
_CUDA_MODULE = struct.pack("<Q", 4) + b"cuda"


def around_placeholder(modules: bytes) -> Embedding:
    """Splits serialized modules at the placeholder, and takes its length out of their sizes."""
    before, found, after = modules.partition(PLACEHOLDER)
    if not found:
        return Embedding(modules, b"", [])
    # The sizes of the whole, of the CUDA module, and of its binary.
    fields = [0, before.index(_CUDA_MODULE) + len(_CUDA_MODULE), len(before) - 8]
    emptied = bytearray(before)
    for offset in fields:
        (size,) = struct.unpack_from("<Q", emptied, offset)
        struct.pack_into("<Q", emptied, offset, size - len(PLACEHOLDER))
    return Embedding(bytes(emptied), after, fields)
