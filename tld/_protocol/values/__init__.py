"""Turns kernel arguments into Python expressions, which is how they travel and are recorded.

An expression gives a copy of the value as it was, and a value for which none does is refused.
Beside builtins, the expressions use `T`, `torch`, and the helpers that workers supply, which
docs/formats.md lists. Values are recognized by their type's name, so describing imports nothing.
"""

from tld._protocol.values.objects import Undescribable
from tld._protocol.values.writing import describe, describe_call

__all__ = ["Undescribable", "describe", "describe_call"]
