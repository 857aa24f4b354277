"""The search for a guess mends its values by the lines on which a function fails."""

import ast
import inspect
import textwrap
from typing import Literal, NamedTuple

import pytest

from tld_compiler.user_code.guessing.candidates import Candidates, type_hints
from tld_compiler.user_code.guessing.search import MissingArguments, search


class Tile(NamedTuple):
    block_m: int
    stages: int = 3


def guess(function):
    annotations = dict.fromkeys(inspect.signature(function).parameters, inspect.Parameter.empty)
    tree = ast.parse(textwrap.dedent(inspect.getsource(function)))
    missing = MissingArguments(annotations | type_hints(function), function, tree)
    candidates = Candidates(0, make_dtypes=lambda names, _: names)
    return search(missing, candidates, [], lambda guessed: function(**guessed))


def test_names_and_annotations_give_the_first_values():
    def factory(threads, is_causal, accum_dtype, mode: Literal["a", "b"], tile: Tile):
        return threads, is_causal, accum_dtype, mode, tile

    assert guess(factory) == (128, False, "float32", "a", Tile(64, 3))


def test_each_failed_check_changes_the_values_behind_it():
    def factory(n, width):
        if n != 96:
            raise ValueError(n, "must be", 96)
        half = width // 2
        assert half < 10
        return n, half

    n, half = guess(factory)
    assert n == 96 and half < 10


def test_the_failure_that_got_furthest_is_raised():
    def factory(n):
        assert n == 96
        raise KeyError("whatever the arguments are")

    with pytest.raises(KeyError):
        guess(factory)
