"""What two builds of one kernel must have in common."""

import re

from tld_compiler.native import elf

_LOADED = (".text", ".nv.constant", ".nv.shared", ".nv.global", ".nv.local")
_OF_ONE_BUILD = re.compile(r"_(?:INTERNAL|GLOBAL__N_)_[0-9a-f]{8}\w*")


def machine_code(cubin: bytes) -> list[tuple[str, int, bytes]]:
    """The name, size and bytes of each section that is loaded onto the GPU."""
    return sorted(
        (_OF_ONE_BUILD.sub("", section.name), section.size, cubin[section.place])
        for section in elf.sections(cubin)
        if section.name.startswith(_LOADED)
    )
