"""Calls of a loaded function share a kernel only if their compile-time arguments are equal."""

import pytest
import torch

from tld._client.dispatch import EagerCalls, FactoryCalls
from tld._protocol.model import CallingConvention, Dimension


def test_equal_values_of_other_types_get_other_kernels():
    values = [1, 1.0, True, "1", 0.0, -0.0, (1, 2), (1.0, 2), (True, 2), [1, 2], ((1,),), ((1.0,),)]
    fetched = []

    def fetch(args, kwargs):
        fetched.append(args)
        return repr(args[0]), CallingConvention(launches=False)

    factory = FactoryCalls(fetch)
    for _ in range(3):
        assert [factory.call((each,), {}) for each in values] == list(map(repr, values))
    assert len(fetched) == len(values)


def test_the_constants_of_an_eager_kernel_may_depend_on_its_other_arguments():
    def fetch(args, kwargs):
        axis = kwargs["axis"]
        extent = (args[0] if args else kwargs["x"]).shape[axis]
        fetched.append(extent)
        constants = [Dimension("x", axis, False, "n")]
        return (lambda x, scale: (extent, scale)), calling._replace(constants=constants)

    fetched = []
    calling = CallingConvention(True, ["x", "scale", "axis"], ["x", "scale"], {"scale": "1.5"})
    eager = EagerCalls("f", calling, fetch)

    assert eager.call((torch.ones(2, 3),), {"axis": 0}) == (2, 1.5)
    assert eager.call((torch.ones(2, 3), 4.0), {"axis": 1}) == (3, 4.0)
    assert eager.call((torch.ones(5, 3),), {"axis": 0}) == (5, 1.5)
    assert eager.call((), {"axis": 0, "scale": 2.0, "x": torch.ones(2, 7)}) == (2, 2.0)
    assert fetched == [2, 3, 5]
    with pytest.raises(TypeError, match="needs a value for x"):
        eager.call((), {"axis": 0})
    with pytest.raises(TypeError, match="each once"):
        eager.call((1,), {"x": 1})
