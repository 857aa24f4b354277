"""Trouble with the machine is told apart from trouble with a kernel, and none of it lasts."""

import asyncio
import errno
import shutil
from types import SimpleNamespace

import pytest
from filelock import FileLock

import scripted
from harness import IMPORTS, LIGHT_PYTHON, light_kernel, scale_kernel
from rig import until
from tld._daemon.base import gpu
from tld._daemon.base.background import first_cause
from tld._daemon.execution.toolchain_server import JobDied, ServerSpec, ToolchainServer
from tld._daemon.execution.toolchains import Toolchains
from tld._errors import ToolchainFault
from tld._protocol import wire
from tld._protocol.dry_runs import DryRun
from tld._protocol.model import Device, Gpu, Gpus, Specialization, Stage
from tld._protocol.requests import Build, Fetch, Selection
from tld._store import records
from tld._store.records import Records, Remembered

CALL = Remembered("scale", Specialization("recorded", {"n": "64"}))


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


async def test_a_full_disk_is_named(rig, monkeypatch):
    async def die(*_):
        raise JobDied(1, "", "")

    monkeypatch.setattr(rig.executor, "_run_here", die)
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=0))
    rig.write("k.py", IMPORTS + scale_kernel())
    with pytest.raises(ExceptionGroup) as raised:
        await rig.build()
    assert "is full; make room" in str(first_cause(raised.value))


async def test_a_gpu_probe_that_hangs_is_given_up_and_tried_again(rig, monkeypatch):
    python = rig.write("python", "#!/bin/sh\nexec sleep 600")
    python.chmod(0o755)
    monkeypatch.setattr(gpu, "sys", SimpleNamespace(executable=str(python)))
    for name, value in {"_DRIVER_FILES": ["/"], "_PROBE_SECONDS": 0.2, "_RETRY_SECONDS": 0}.items():
        monkeypatch.setattr(gpu, name, value)
    monkeypatch.setattr(gpu, "_probes", {})
    assert await gpu.local_device(rig.context) is None

    answer = rig.root / "answer"
    answer.write_bytes(wire.pack(Gpus([Gpu(Device("GPU", 9, 0, 1, 1, 1, 1, 1, 1), "", [])])))
    rig.write("python", f"#!/bin/sh\ncat {answer}")
    monkeypatch.setattr(gpu, "_PROBE_SECONDS", 60)
    await until(lambda: not gpu._probes, "the failure is forgotten")
    assert (await gpu.local_device(rig.context)).name == "GPU"


@pytest.mark.slow
async def test_a_server_that_is_evicted_while_it_starts_leaves(tmp_path):
    spec = ServerSpec("tvm", str(LIGHT_PYTHON), (("PATH", "/usr/bin:/bin"),))
    server = ToolchainServer(spec, str(tmp_path), "", "")
    server.retire()
    await asyncio.shield(server.ready)
    await until(lambda: server.has_ended, "it has left")
    assert list(tmp_path.iterdir()) == []


def test_running_out_of_memory_in_tvms_lowering_is_not_the_kernels_result(workspace):
    exhausted = """
import tvm
@tvm.register_global_func("tvm_callback_cuda_postproc")
def exhausted(code, target):
    raise MemoryError
"""
    workspace.use_light_compiler()
    workspace.write("k.py", light_kernel(head=exhausted))
    assert "TVM cannot lower here: MemoryError" in workspace.here("check", status=3).stderr


async def test_no_server_starts_once_the_daemon_is_stopping(tmp_path):
    toolchains = Toolchains(None, str(tmp_path))
    await toolchains.close()
    with pytest.raises(ToolchainFault, match="stopping"):
        toolchains.server(ServerSpec("tvm", str(LIGHT_PYTHON), ()))


@pytest.mark.parametrize("results", [[JobDied(-9, "", "")], []])
async def test_a_dry_run_that_does_not_finish_is_no_pass(rig, monkeypatch, results):
    async def warnings():
        request = Build(Selection(rig.context, ["k.py"]), Stage.LOWER, dry_runs=True)
        return [(found.code, found.severity) for found in (await rig.ask(request)).diagnostics]

    rig.write("k.py", IMPORTS + scale_kernel())
    with monkeypatch.context() as patch:
        patch.setitem(scripted.SCRIPTS, DryRun, lambda job: results)
        assert await warnings() == [("dry-run-failed", "warning")]
    assert await warnings() == []
