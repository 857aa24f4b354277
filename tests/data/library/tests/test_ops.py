import pytest
import torch

import shelf
from shelf import factories

reference = pytest.importorskip("no_such_reference")


def slow_reference(x):
    for _ in range(10**9):
        x = x + 1
    return x


@pytest.mark.wide
class TestOps:
    @pytest.mark.parametrize("name", shelf.ops.OPS)
    def test_matches(self, name, x):
        expected = slow_reference(reference.run(name, x) and x)
        assert torch.equal(shelf.apply(name, x), expected)


def test_plain_object():
    factories.Scale(256)


def test_object_with_a_lambda():
    factories.Scale(384, lambda value: value + 1)


@pytest.fixture
def weights():
    pytest.fail("there are no weights")


def test_with_weights(weights):
    factories.behind_a_failure(weights.size)
