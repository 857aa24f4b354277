"""A program notices that verification has replaced a library that it holds."""

import warnings

import pytest

from tld._client import verification
from tld._protocol.jobs import Library
from tld._protocol.model import Signature

SIGNATURE = Signature("fill", "main", "cuda", [], [])
FAST = Library(
    b"fast", SIGNATURE, "sm_90a", "", "nvcc", verification="pending", digest="d", unverified=True
)


def test_a_replacement_with_the_same_device_code_is_warned_of():
    verification.note_loaded("replaced", FAST)
    stock = FAST._replace(code=b"other host code", verification="replaced", unverified=None)
    with pytest.warns(RuntimeWarning, match="`fill` has run a fast build .* from stock's"):
        verification.note_loaded("replaced", stock)


def test_a_library_that_passes_is_not_warned_of():
    verification.note_loaded("passes", FAST)
    with warnings.catch_warnings(action="error"):
        verification.note_loaded("passes", FAST._replace(verification="same", unverified=None))
