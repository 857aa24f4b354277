"""Extracts the parts of a cubin that must be equal in two builds of one kernel."""

import re

from tld_compiler.native import elf

_LOADED_SECTIONS = (".text", ".nv.constant", ".nv.shared", ".nv.global", ".nv.local")
_PER_BUILD_SUFFIX = re.compile(r"_(?:INTERNAL|GLOBAL__N_)_[0-9a-f]{8}\w*")


def machine_code(cubin: bytes) -> list[tuple[str, int, bytes]]:
    """Returns the name, size and bytes of each section that is loaded onto the GPU."""
    return sorted(
        (_PER_BUILD_SUFFIX.sub("", section.name), section.size, cubin[section.place])
        for section in elf.sections(cubin)
        if section.name.startswith(_LOADED_SECTIONS)
    )
