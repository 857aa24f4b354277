"""A lowering that rests on the prover is verified against stock's before it leaves the machine."""

import pytest

from harness import IMPORTS, scale_kernel
from tld._protocol.jobs import Library, Lowered
from tld._protocol.model import Stage
from tld._protocol.requests import Build, Selection, VerifyStored
from tld._store import rejections
from tld._store.build_records import LOWERING
from tld._store.store import LIBRARY


def write_kernel(rig, call):
    rig.write("k.py", IMPORTS + scale_kernel(factor=f"T.{call}()"))


async def build(rig, purpose="run"):
    report = await rig.ask(Build(Selection(rig.context, ["k.py"]), Stage.LINK, purpose=purpose))
    return report.kernels[0]


def library_of(rig, kernel):
    return rig.daemon.cache.get(LIBRARY, kernel.key, Library)


def lowering_is_unverified(rig):
    store = rig.daemon.cache.store
    (key,) = store.keys(LOWERING)
    return store.record(LOWERING, key, Lowered).is_unverified


async def test_a_lowering_that_stock_confirms_keeps_its_library(rig):
    write_kernel(rig, "needs_proof")
    kernel = await build(rig)
    assert library_of(rig, kernel).verification == "pending" and lowering_is_unverified(rig)
    await rig.ask(VerifyStored(rig.context, None))
    assert library_of(rig, kernel).verification == "same" and not lowering_is_unverified(rig)
    assert (await build(rig, "file")).status == "cached"
    assert rig.counters["device_compiles"] == 1


async def test_a_lowering_that_differs_is_replaced_for_those_who_hold_it_and_who_ask_again(rig):
    write_kernel(rig, "differs_with_plain_z3")
    kernel = await build(rig)
    assert b"// fast" in library_of(rig, kernel).code
    await rig.ask(VerifyStored(rig.context, None))
    (rejection,) = rejections.latest(rig.daemon.cache.store, 5)
    assert "stock's lowering gives other code" in rejection.message
    assert library_of(rig, kernel).verification == "replaced"
    for library in (library_of(rig, kernel), library_of(rig, await build(rig))):
        assert b"// fast" not in library.code and library.unverified is None


async def test_a_kernel_that_stock_cannot_lower_is_withdrawn(rig):
    write_kernel(rig, "fails_with_plain_z3")
    kernel = await build(rig)
    assert kernel.status == "built"
    await rig.ask(VerifyStored(rig.context, None))
    assert library_of(rig, kernel) is None
    assert (await build(rig)).status == "failed"


@pytest.mark.parametrize("is_built_before", [False, True])
@pytest.mark.parametrize(("purpose", "settings"), [("file", ""), ("run", "z3-memo = false")])
async def test_a_file_or_the_setting_gets_stocks_lowering(rig, is_built_before, purpose, settings):
    write_kernel(rig, "differs_with_plain_z3")
    if is_built_before:
        await build(rig)
    rig.write("tld.toml", settings)
    library = library_of(rig, await build(rig, purpose))
    assert b"// fast" not in library.code and library.unverified is None
