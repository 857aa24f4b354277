"""What two builds of one kernel must have in common."""

import re
import struct

_LOADED = (".text", ".nv.constant", ".nv.shared", ".nv.global", ".nv.local")
_TAKES_NO_BYTES = 8  # ELF's SHT_NOBITS
_OF_ONE_BUILD = re.compile(r"_(?:INTERNAL|GLOBAL__N_)_[0-9a-f]{8}\w*")


def machine_code(cubin: bytes) -> list[tuple[str, int, bytes]]:
    """The name, size and bytes of each section that is loaded onto the GPU."""
    (table,) = struct.unpack_from("<Q", cubin, 0x28)
    row_size, count, names_row = struct.unpack_from("<HHH", cubin, 0x3A)
    rows = [struct.unpack_from("<II16xQQ", cubin, table + at * row_size) for at in range(count)]
    sections = []
    for name_at, kind, start, size in rows:
        name_at += rows[names_row][2]
        name = cubin[name_at : cubin.index(b"\0", name_at)].decode()
        if name.startswith(_LOADED):
            data = b"" if kind == _TAKES_NO_BYTES else cubin[start : start + size]
            sections.append((_OF_ONE_BUILD.sub("", name), size, data))
    return sorted(sections)
