"""`python restricted.py FEATURE... -- COMMAND`: runs a command as on a Linux that lacks features.

The features are `landlock`, `listener` (of seccomp) and `seccomp`.
"""

import ctypes
import errno
import os
import struct
import sys

SECCOMP = {"x86_64": 317, "aarch64": 277}[os.uname().machine]
LANDLOCK_CREATE_RULESET, NEW_LISTENER = 444, 8
LOAD, IF_EQUAL, IF_ANY_BIT, RETURN = 0x20, 0x15, 0x45, 0x06
MISSING, ALLOW = (RETURN, 0, 0, 0x50000 | errno.ENOSYS), (RETURN, 0, 0, 0x7FFF0000)
RULES = {
    "landlock": [(IF_EQUAL, 0, 1, LANDLOCK_CREATE_RULESET), MISSING],
    "seccomp": [(IF_EQUAL, 0, 1, SECCOMP), MISSING],
    "listener": [
        (IF_EQUAL, 0, 3, SECCOMP),
        (LOAD, 0, 0, 24),
        (IF_ANY_BIT, 0, 1, NEW_LISTENER),
        MISSING,
    ],
}

split = sys.argv.index("--")
steps = [step for name in sys.argv[1:split] for step in [(LOAD, 0, 0, 0), *RULES[name]]]
code = ctypes.create_string_buffer(b"".join(struct.pack("=HBBI", *s) for s in [*steps, ALLOW]))
libc = ctypes.CDLL(None)
libc.prctl(38, 1, 0, 0, 0)
assert libc.syscall(SECCOMP, 1, 0, struct.pack("HP", len(steps) + 1, ctypes.addressof(code))) == 0
os.execv(sys.argv[split + 1], sys.argv[split + 1 :])
