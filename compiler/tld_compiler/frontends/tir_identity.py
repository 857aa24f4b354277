"""Computes the digests that tell one kernel's TIR from another's."""

from collections.abc import Sequence
from typing import Any

import tvm_ffi

from tld._protocol import fingerprints
from tld._protocol.jobs import Unit


def digest(tir: Any, printed: str) -> str:
    """Combines the printed TIR, which omits some types, with its hash, which omits names."""
    return fingerprints.key_of(printed, tvm_ffi.structural_hash(tir, True))


def with_own_lowering(unit: Unit, made: Sequence[object]) -> Unit:
    """Adds the result of a lowering that user code has customized to a unit's digests."""
    return unit._replace(
        digest=fingerprints.key_of(unit.digest, made),
        printed_digest=fingerprints.key_of(unit.printed_digest, made),
    )
