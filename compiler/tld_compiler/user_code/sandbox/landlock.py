"""Landlock, which lets a process change files only in one folder."""

import ctypes
import os
import struct

from tld_compiler.user_code.sandbox import seccomp

_CREATE_RULESET, _ADD_RULE, _RESTRICT_SELF = 444, 445, 446  # the same on every architecture
_WRITE_FILE, _REFER, _TRUNCATE = 1 << 1, 1 << 13, 1 << 14
_REMOVE_AND_MAKE = 0x1FF << 4

_libc = ctypes.CDLL(None)


def restrict_writes_to(folder: str) -> bool:
    """Returns whether Linux has agreed."""
    version = _libc.syscall(_CREATE_RULESET, None, 0, 1)
    on_files = _WRITE_FILE | (_TRUNCATE if version >= 3 else 0)
    handled = on_files | _REMOVE_AND_MAKE | (_REFER if version >= 2 else 0)
    ruleset = _libc.syscall(_CREATE_RULESET, struct.pack("=Q", handled), 8, 0)
    if ruleset < 0:
        return False
    for path, allowed in ((folder, handled), (os.devnull, on_files)):
        beneath = os.open(path, os.O_PATH)
        _libc.syscall(_ADD_RULE, ruleset, 1, struct.pack("=Qi", allowed, beneath), 0)
        os.close(beneath)
    seccomp.forbid_new_privileges()
    refused = _libc.syscall(_RESTRICT_SELF, ruleset, 0)
    os.close(ruleset)
    return not refused
