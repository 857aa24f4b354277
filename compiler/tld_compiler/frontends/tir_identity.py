"""What tells one kernel's TIR from another's."""

from collections.abc import Sequence
from typing import Any

import tvm_ffi

from tld._protocol import fingerprints
from tld._protocol.jobs import Unit


def digest(tir: Any, printed: str) -> str:
    """The printer leaves out some types, and the structural hash leaves out names."""
    return fingerprints.key_of(printed, tvm_ffi.structural_hash(tir, True))


def with_own_lowering(unit: Unit, made: Sequence[object]) -> Unit:
    """Where user code has had a say in lowering, what came out is a part of the identity."""
    return unit._replace(
        digest=fingerprints.key_of(unit.digest, made),
        printed_digest=fingerprints.key_of(unit.printed_digest, made),
    )
