"""Uses Landlock to let a process change files only in one folder."""

import ctypes
import os
import struct

from tld_compiler.user_code.sandbox import seccomp

_CREATE_RULESET, _ADD_RULE, _RESTRICT_SELF = 444, 445, 446  # the same on every architecture
_WRITE_FILE, _REFER, _TRUNCATE = 1 << 1, 1 << 13, 1 << 14
_REMOVE_AND_MAKE = 0x1FF << 4
_ASK_VERSION = _PATH_BENEATH = 1

_libc = ctypes.CDLL(None)


def restrict_writes_to(folder: str) -> bool:
    """Restricts this process and its children. Returns whether Linux has agreed."""
    version = _libc.syscall(_CREATE_RULESET, None, 0, _ASK_VERSION)
    on_files = _WRITE_FILE | (_TRUNCATE if version >= 3 else 0)
    handled = on_files | _REMOVE_AND_MAKE | (_REFER if version >= 2 else 0)
    ruleset = _libc.syscall(_CREATE_RULESET, struct.pack("=Q", handled), 8, 0)
    if ruleset < 0:
        return False
    for path, allowed in ((folder, handled), (os.devnull, on_files)):
        beneath = os.open(path, os.O_PATH)
        _libc.syscall(_ADD_RULE, ruleset, _PATH_BENEATH, struct.pack("=Qi", allowed, beneath), 0)
        os.close(beneath)
    seccomp.forbid_new_privileges()
    refused = _libc.syscall(_RESTRICT_SELF, ruleset, 0)
    os.close(ruleset)
    return not refused
