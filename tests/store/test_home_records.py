"""The calls that a home records survive a failed read, and their lock delays no other client."""

import errno
import json

from filelock import FileLock

from harness import IMPORTS, scale_kernel
from rig import until
from tld._protocol.model import Position, Specialization
from tld._protocol.requests import Fetch
from tld._store import atomic, records
from tld._store.records import OmittedKernel, RecordedCall, Records

CALL = RecordedCall("scale", Specialization("recorded", {"n": "64"}))


async def test_records_that_cannot_be_read_for_now_are_kept(tmp_path, monkeypatch):
    def exhausted(*_):
        raise OSError(errno.EMFILE, "too many open files")

    kept = Records(str(tmp_path))
    await kept.add("/k.py", CALL)
    with monkeypatch.context() as patch:
        patch.setattr(records, "open", exhausted, raising=False)
        assert not await kept.add("/k.py", CALL._replace(kernel="other"))
    assert kept.of("/k.py") == [CALL]


async def test_a_lock_on_the_records_holds_up_no_other_client(rig):
    path = rig.write("k.py", IMPORTS + scale_kernel())
    (folder := rig.workspace.home / "records/v1").mkdir(parents=True)
    with FileLock(folder / "lock"):
        fetching = rig.ask(Fetch(rig.context, str(path), "scale", CALL.specialization))
        await until(lambda: rig.counters["device_compiles"], "only the record is left to do")
        assert (await rig.build("k.py")).kernels
        assert not fetching.done()
    assert (await fetching).library


async def test_an_omitted_kernel_that_was_stored_as_a_guess_is_still_omitted(tmp_path):
    records, file = Records(str(tmp_path)), "/src/ops.py"
    guess = {"args_from": "guess", "options": [{"omitted": "it has no call"}]}
    stored = {"format": 1, "file": file, "calls": [{"kernel": "fused", "specialization": guess}]}
    atomic.write(records.path(file), json.dumps(stored).encode())
    omitted = OmittedKernel("fused", "it has no call")
    assert list(records.all()) == [(file, [omitted])]
    assert not await records.add(file, omitted)
    assert await records.add(file, CALL)
    assert list(records.all()) == [(file, [CALL, omitted])]
    assert records.of(file) == [CALL]


async def test_the_place_of_a_call_keeps_its_stored_name(tmp_path):
    records, file = Records(str(tmp_path)), "/src/ops.py"
    call = RecordedCall("scale", CALL.specialization._replace(args_at=Position(file, 7)))
    await records.add(file, call)
    with open(records.path(file)) as stored:
        assert json.load(stored)["calls"][0]["specialization"]["origin"]["line"] == 7
    assert records.of(file) == [call]
