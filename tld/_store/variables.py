"""Conceals the values of environment variables in archives.

An archive must tell, with no compiler, whether a variable that a kernel read has the same value.
The store's fingerprints are fast hashes, by which anyone could try guesses at a password. So an
archive has them hashed again as passwords are, with a salt and scrypt.
"""

import hashlib
from functools import lru_cache

from tld._protocol import fingerprints
from tld._protocol.jobs import Inputs, Program

_SCRYPT = "scrypt:"  # then the salt, a colon and the hash
_WHOLE = "environ"  # the surrounding that stands for all variables together


def concealed(inputs: Inputs, archive_salt: str) -> Inputs:
    """Returns inputs that are fit to leave the machine.

    Code that walks the environment reads every variable, and one hash then stands for them all.
    """

    def conceal(name: str, fingerprint: str) -> str:
        if fingerprint == fingerprints.ABSENT:
            return fingerprint
        return _hardened(fingerprint, fingerprints.key_of(archive_salt, name)[:32])

    if whole := inputs.surroundings.get(_WHOLE):
        surroundings = inputs.surroundings | {_WHOLE: conceal("", whole)}
        return inputs._replace(environ={}, surroundings=surroundings)
    return inputs._replace(environ={n: conceal(n, known) for n, known in inputs.environ.items()})


def comparable(inputs: Inputs, program: Program) -> Inputs:
    """Puts the plain fingerprint in the place of each concealed one that the program matches."""

    def plain(known: str, now: str) -> str:
        if not known.startswith(_SCRYPT) or now == fingerprints.ABSENT:
            return known
        return now if _hardened(now, known.split(":")[1]) == known else known

    environ = {
        name: plain(known, fingerprints.of_variable(program.environ.get(name)))
        for name, known in inputs.environ.items()
    }
    surroundings = dict(inputs.surroundings)
    if whole := surroundings.get(_WHOLE):
        surroundings[_WHOLE] = plain(whole, fingerprints.key_of(program.environ))
    return inputs._replace(environ=environ, surroundings=surroundings)


@lru_cache(maxsize=1024)
def _hardened(fingerprint: str, salt: str) -> str:
    """Hashes with 32 MiB of memory, which takes about a tenth of a second."""
    hashed = hashlib.scrypt(
        fingerprint.encode(), salt=salt.encode(), n=1 << 15, r=8, p=1, maxmem=64 << 20, dklen=32
    )
    return f"{_SCRYPT}{salt}:{hashed.hex()}"
