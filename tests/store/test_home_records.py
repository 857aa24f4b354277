"""The calls that a home records survive a failed read, and their lock delays no other client."""

import errno

from filelock import FileLock

from harness import IMPORTS, scale_kernel
from rig import until
from tld._protocol.model import Specialization
from tld._protocol.requests import Fetch
from tld._store import records
from tld._store.records import RecordedCall, Records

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
