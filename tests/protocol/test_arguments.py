"""An argument arrives as it was, or is refused."""

import dataclasses
import functools
import io
import pathlib
import random
import struct
import threading

import numpy
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import argument_kinds as kinds
import tld
from harness import IMPORTS, SUPPORT, fresh_number, scale_kernel
from tld._client.dispatch import FactoryCalls
from tld._daemon.delivery import calls
from tld._protocol import values
from tld._protocol.model import CallingConvention, Specialization
from tld._settings import StatedKernel
from tld._source.discovery import Parameters
from tld._store import records_file
from tld._store.build_records import BuildRecord
from tld_compiler.user_code.arguments import Evaluator

# A kernel's module may use any name for its own ends.
SHADOWING = dict.fromkeys(["float", "complex", "range", "frozenset", "instance", "torch"])


def arrived(call):
    evaluated = Evaluator(call, SHADOWING, {"torch": torch})
    return evaluated.args, evaluated.kwargs


def sent(*args, **kwargs):
    args, kwargs = values.describe_call(args, kwargs)
    return Specialization("recorded", kwargs, args)


@settings(max_examples=150, derandomize=True, database=None, deadline=None)
@given(st.integers())
def test_arguments_arrive_as_they_were_directly_and_through_the_records_file(
    tmp_path_factory, seed
):
    chance, leaves = random.Random(seed), [[]]
    first, second, third = (kinds.random_value(chance, leaves) for _ in range(3))
    call, path = sent(first, z=second, a=third), tmp_path_factory.mktemp("records") / "r.toml"
    path.write_bytes(records_file._extended(str(path), b"", [StatedKernel("k.py", call)], [])[0])
    (entry,) = records_file.read(str(path))

    expected = kinds.observed(([first], {"z": second, "a": third}))
    assert kinds.observed(arrived(call)) == expected
    assert kinds.observed(arrived(entry.specialization)) == expected


def test_the_objects_of_a_factorys_call_and_of_its_jit_functions_stay_apart():
    outer, inner = [1], [2]
    first = sent(outer, outer).args
    second, _ = values.describe_call([inner, inner], {}, beside=first)
    args, _ = arrived(Specialization("recorded", args=first + second))
    assert kinds.observed(args) == kinds.observed([outer, outer, inner, inner])


def holding_itself():
    value = kinds.Plain([])
    value.a.append(value)
    return value


@dataclasses.dataclass
class Failure(Exception):
    code: int


@pytest.mark.parametrize(
    "value",
    [
        *(object(), lambda: 1, functools.partial(abs, 1), threading.Lock(), io.StringIO()),
        *(pathlib.Path("a"), Failure(1), kinds.Plain(kinds.Plain(1).__eq__), holding_itself()),
        *(numpy.ones(2), numpy.timedelta64(5, "ns"), numpy.dtype([("a", "f4")])),
        *(torch.ones(2).to_sparse(), struct.unpack("d", b"\x01\0\0\0\0\0\xf8\x7f")[0]),
    ],
    ids=lambda value: type(value).__name__,
)
def test_a_value_that_would_change_is_refused(value):
    with pytest.raises(TypeError, match="cannot be sent to the compiler"):
        values.describe([value])


def test_the_expressions_of_earlier_records_are_still_read_and_still_written():
    earlier = {
        'lookup("argument_kinds:Plain")(a=1, b=2)': kinds.Plain(1),
        'lookup("argument_kinds:Frozen")(a=1)': kinds.Frozen(a=1),
        'lookup("argument_kinds:Pair")(a=1, b=0)': kinds.Pair(1),
        "instance(lookup(\"argument_kinds:Object\"), {'a': [1]})": kinds.Object(1),
    }
    assert sent(*earlier.values()).args == list(earlier)
    earlier['lookup("argument_kinds:Wrapping")(a=1)'] = kinds.Wrapping(1)
    args, _ = arrived(Specialization("recorded", args=list(earlier)))
    assert kinds.observed(args) == kinds.observed(list(earlier.values()))


def test_calls_share_a_kernel_only_if_their_arguments_look_alike():
    def fetch(args, kwargs):
        return kinds.observed(args), CallingConvention(launches=False)

    factory, row, pair = FactoryCalls(fetch), [], kinds.Swapped(1)
    for args in [(row, row), (row, []), (pair,), (pair,)]:
        assert factory.call(args, {}) == kinds.observed(args)
        pair.extra = len(vars(pair))


def test_an_archive_does_not_serve_keywords_in_another_order():
    parameters = Parameters(["options"], takes_any_keyword=True)
    record = BuildRecord(*[""] * 7, {"a": "1", "b": "2"}, None, {})
    assert calls.differences(sent(a=1, b=2), parameters, record) == []
    assert calls.differences(sent(b=2, a=1), parameters, record)


@pytest.fixture
def load(workspace, monkeypatch):
    monkeypatch.setenv("TLD_HOME", str(workspace.home))
    monkeypatch.chdir(workspace.root)

    def load(factor):
        workspace.write("k.py", IMPORTS + scale_kernel(factor=factor, parameters="x0, n=128"))
        return tld.load("k.py", target="c")

    return load


@pytest.mark.parametrize(
    ("factor", "words"),
    [
        ("x0.storage_offset()", "`storage_offset` of a tensor argument"),
        ("getattr(x0, 'is_shuffled', 0)", "`is_shuffled` of a tensor argument"),
        ("float(x0.sum())", "the data of a tensor"),
    ],
)
def test_a_kernel_that_reads_what_is_not_sent_of_a_tensor_is_refused(load, factor, words):
    with pytest.raises(tld.CompileError, match=words):
        load(factor)(kinds.having(torch.ones(4)[1:], is_shuffled=1))


def test_a_kernel_that_changes_its_argument_is_not_taken_for_that_of_the_changed_one(
    load, workspace
):
    workspace.write("k.py", IMPORTS + scale_kernel(factor="factor", parameters="row, n=128"))
    workspace.edit("k.py", "@tilelang.jit(out_idx=[-1])", "")
    workspace.edit("k.py", "    @T.prim_func", "    factor = row.pop()\n    @T.prim_func")
    scale = tld.load("k.py", target="c", out_idx=[-1])
    first = fresh_number()  # or the store might have its kernel from another test
    assert scale([first, 3])(torch.ones(128))[0] == 3
    workspace.write("tld.toml", "no-compile = true")
    with pytest.raises(tld.CompileError, match=rf"row=\[{first}\] \(built: \[{first}, 3\]\)"):
        scale([first])


FACTORY = """
def {name}(first, second):
    seen = argument_kinds.checksum([first, second])

    @T.prim_func
    def main(y: T.Tensor((1,), "float32")):
        with T.Kernel(1):
            y[0] = seen

    return main
"""
PROGRAM = """
import pytest, random, tilelang, tld, argument_kinds as kinds, k

chance, leaves = random.Random(1), [*kinds.tensors(), *kinds.tilelang_values()]
first = [*leaves, *kinds.HASHABLE, *(wrap(1) for wrap in kinds.WRAPPERS)]
second = [kinds.random_value(chance, leaves) for _ in range(60)]
loaded = tld.load("k.py:loaded", target="c", out_idx=[0])
assert loaded(first, second)()[0] == kinds.checksum([first, second])
tilelang.compile(k.compiled(first, second), target="c", out_idx=[0])
assert loaded(k.macro, 0)()[0] == kinds.checksum([k.macro, 0])


def namesake(): ...


with pytest.raises(TypeError, match="cannot import this program's `__main__`"):
    loaded(namesake, 0)
tilelang.compile(k.compiled(namesake, 0), target="c", out_idx=[0])
"""


def test_every_kind_arrives_through_load_and_through_what_tld_run_records(workspace):
    head = "import argument_kinds\n\n@T.macro\ndef macro(): ...\n\ndef namesake(): ...\n"
    factories = FACTORY.format(name="loaded") + FACTORY.format(name="compiled")
    workspace.write("k.py", IMPORTS + head + factories)
    workspace.write("argument_kinds.py", (SUPPORT / "argument_kinds.py").read_bytes())
    workspace.write("main.py", PROGRAM)
    workspace.write("tld.toml", 'records = "r.toml"')
    workspace.tld("run", "main.py")
    before = workspace.counters()

    kernels = workspace.json("build", "r.toml")["kernels"]

    assert [each["name"] for each in kernels] == ["compiled", "loaded", "loaded"]
    assert workspace.work_since(before) == (0, 0), "each record gives the kernel that was run"
    assert len(records_file.omissions(str(workspace.root / "r.toml"))) == 1
