"""Reads 64-bit ELF files: cubins, and shared libraries."""

import mmap
import struct
from typing import NamedTuple

_TAKES_NO_BYTES = 8  # SHT_NOBITS
_SYMBOL_BYTES = 24


class Section(NamedTuple):
    """Describes one section of an ELF file."""

    name: str
    size: int
    place: slice  # in the file


def sections(image: bytes | mmap.mmap) -> list[Section]:
    """Returns the sections of an ELF file."""
    (table,) = struct.unpack_from("<Q", image, 0x28)
    row_size, count, names_row = struct.unpack_from("<HHH", image, 0x3A)
    rows = [struct.unpack_from("<II16xQQ", image, table + at * row_size) for at in range(count)]
    _, _, names_start, _ = rows[names_row]
    found = []
    for name_at, kind, start, size in rows:
        end = start if kind == _TAKES_NO_BYTES else start + size
        found.append(Section(_text(image, names_start + name_at), size, slice(start, end)))
    return found


def references(path: str, table: str, prefixes: tuple[str, ...]) -> list[tuple[str, int]]:
    """Returns the name and offset of each relocation in `table` whose symbol has such a prefix."""
    starts = tuple(prefix.encode() for prefix in prefixes)
    with open(path, "rb") as file, mmap.mmap(file.fileno(), 0, prot=mmap.PROT_READ) as image:
        places = {section.name: section.place for section in sections(image)}
        symbols, names = places[".dynsym"].start, places[".dynstr"].start
        found = []
        for offset, symbol in struct.iter_unpack("<Q4xI8x", image[places.get(table, slice(0))]):
            if symbol:
                (name_at,) = struct.unpack_from("<I", image, symbols + symbol * _SYMBOL_BYTES)
                name = image[names + name_at : image.find(b"\0", names + name_at)]
                if name.startswith(starts):
                    found.append((name.decode(), offset))
        return found


def _text(image: bytes | mmap.mmap, start: int) -> str:
    return image[start : image.find(b"\0", start)].decode()
