"""A failure of the machine is never stored or shared as a stage's result."""

import errno
import os
import shutil
import signal
from types import SimpleNamespace

import pytest

import scripted
from followers import type_in
from harness import IMPORTS, light_kernel, scale_kernel
from rig import until
from tld._daemon.arguments.rehearsals import Rehearsal
from tld._daemon.base.background import first_cause
from tld._daemon.execution.toolchain_server import JobDied
from tld._errors import is_machine_failure
from tld._protocol import jobs
from tld._protocol.dry_runs import DryRun, Listing
from tld._protocol.editing import Checked, Subscribe
from tld._protocol.model import Specialization, Stage
from tld._protocol.rehearsal import ObservedCall, RehearsalStarted, Rehearse, Rehearsed
from tld._protocol.requests import Build, Selection
from tld_compiler.checking.dry_run import runner
from tld_compiler.frontends import policy
from tld_compiler.frontends.interface import ToolchainError
from tld_compiler.native import tools

BROKEN = IMPORTS + scale_kernel(factor="(T.lowering_error() if n == 32 else 1)", parameters="n")


def check(rig, *places):
    request = Build(Selection(rig.context, list(places)), Stage.LOWER)
    return rig.ask(request._replace(dry_runs=True))


def call_of(file):
    return ObservedCall(1, file, "scale", Specialization("rehearsal", {"n": "32"}), "done", True)


def codes(report):
    return [diagnostic.code for diagnostic in report.diagnostics]


@pytest.mark.parametrize("number", [signal.SIGALRM, signal.SIGKILL, signal.SIGABRT])
async def test_a_rehearsal_that_dies_is_run_again(rig, monkeypatch, number):
    path = rig.write("k.py", BROKEN + "scale(32)")
    monkeypatch.setitem(scripted.SCRIPTS, Rehearse, lambda job: [JobDied(-number, "", "")])
    assert codes(await check(rig, "k.py")) == ["unspecialized"]
    monkeypatch.setitem(scripted.SCRIPTS, Rehearse, lambda job: [call_of(str(path))])
    for _ in range(2):
        assert codes(await check(rig, "k.py")) == ["lowering"]
    assert rig.counters["rehearsals"] == 2


async def test_an_editor_does_not_wait_for_a_time_out_after_each_keystroke(rig, monkeypatch):
    path = rig.write("k.py", IMPORTS + scale_kernel(factor=2) + "scale(32)")
    monkeypatch.setitem(scripted.SCRIPTS, Rehearse, lambda job: [JobDied(-signal.SIGALRM, "", "")])
    rig.ask(Subscribe())
    for factor in "23":
        rig.replies.clear()
        await type_in(rig, path, path.read_text().replace("* 2", f"* {factor}"))
        await until(lambda: rig.received(Checked), "the check ends")
    assert rig.counters["rehearsals"] == 1


async def test_a_job_that_is_started_again_gives_no_test_anothers_calls(rig, monkeypatch):
    def killed_after_the_first(job):
        for runs in (job.runs[:1], job.runs):
            yield RehearsalStarted()
            for script_run in runs:
                yield from (call_of(script_run.goal.file), Rehearsed(jobs.Inputs(), is_over=True))

    monkeypatch.setitem(scripted.SCRIPTS, Rehearse, killed_after_the_first)
    rig.write("tld.toml", "jobs = 1")
    for name in "ab":
        rig.write(f"{name}.py", BROKEN)
        rig.write(f"test_{name}.py", f"from {name} import scale\ndef test_it():\n    scale(32)")
    assert codes(await check(rig, ".")) == ["lowering", "lowering"]
    assert [len(job.runs) for job in rig.executor.jobs if isinstance(job, Rehearse)] == [2]
    stored = [e.key for e in rig.daemon.cache.store.entries() if e.kind == "rehearsal"]
    found = [rig.daemon.cache.get("rehearsal", key, Rehearsal).calls for key in stored]
    assert sorted(seen.file for calls in found for seen in calls) == [
        str(rig.root / name) for name in ("a.py", "b.py")
    ]


def exhausted_dry_run(job):
    results = []
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(runner, "Function", lambda listing: bytearray(1 << 60))
        runner.run(job, results.append)
    assert "MemoryError" in results[0].message
    return [result for result in results if not isinstance(result, jobs.Log)]


def dying_lowering(job):
    return [next(scripted.lower(job)), JobDied(-signal.SIGKILL, "", "")]


@pytest.mark.parametrize(
    ("kind", "failing"), [(DryRun, exhausted_dry_run), (jobs.Lower, dying_lowering)]
)
async def test_a_dry_run_that_fails_or_lacks_its_input_is_run_again(
    rig, monkeypatch, kind, failing
):
    rig.write("k.py", IMPORTS + scale_kernel(factor="T.hang()"))
    with monkeypatch.context() as patch:
        patch.setitem(scripted.SCRIPTS, kind, failing)
        assert "deadlock" not in codes(await check(rig, "k.py"))
    assert codes(await check(rig, "k.py")) == ["deadlock"]


def test_an_analysis_is_left_out_for_its_own_faults_only():
    def send_with(failure):
        def listing():
            raise failure

        sent = []
        policy.send_lowering(jobs.Lowered(), jobs.Facts, listing, sent.append)
        return sent

    assert send_with(KeyError("an unknown node"))[-1] == Listing()
    with pytest.raises(ToolchainError, match="MemoryError"):
        send_with(MemoryError())


def test_a_compiler_that_is_killed_as_it_is_probed_is_not_taken_for_missing(tmp_path):
    assert tools._output([str(tmp_path / "absent")]) == tools._output(["false"]) == ""
    with pytest.raises(ToolchainError, match="killed"):
        tools._output(["sh", "-c", "kill -KILL $$"])


def test_failures_of_the_machine_are_told_from_mistakes():
    def caused_by(cause):
        error = ValueError("cannot go on")
        error.__cause__, cause.__context__ = cause, error
        return error

    failures = [
        MemoryError(),
        OSError(errno.ENOSPC, os.strerror(errno.ENOSPC)),
        RuntimeError("DefaultCPUAllocator: can't allocate memory"),
        ImportError("libx.so: failed to map segment from shared object"),
        ExceptionGroup("threads", [KeyError(), MemoryError()]),
    ]
    mistakes = [FileNotFoundError(errno.ENOENT, "no such file"), ImportError("no module named x")]
    assert all(is_machine_failure(one) and is_machine_failure(caused_by(one)) for one in failures)
    assert not any(is_machine_failure(caused_by(one)) for one in mistakes)


def test_user_code_that_meets_a_failure_of_the_machine_is_run_again(workspace):
    def counted():
        before = workspace.counters()
        workspace.json("check", *files, status=None)
        now = workspace.counters()
        return [now[name] - before.get(name, 0) for name in ("elaborations", "rehearsals")]

    workspace.write("tld.toml", "")
    workspace.write("hungry.py", "bytearray(1 << 60)")
    files = {
        "in_import.py": "import hungry" + scale_kernel(),
        "in_kernel.py": scale_kernel(factor="full()")
        + "def full():\n    raise OSError(28, 'No space left on device')",
        "in_argument.py": scale_kernel().replace("@tile", "# tld: n=bytearray(1 << 60)\n@tile"),
        "in_script.py": scale_kernel()
        + "if __name__ == '__main__':\n    scale(bytearray(1 << 60))",
    }
    for name, text in files.items():
        workspace.write(name, IMPORTS + text)
    counted()
    elaborations, rehearsals = counted()
    assert elaborations >= 3 and rehearsals == 1


async def test_a_full_disk_is_named(rig, monkeypatch):
    async def die(*_):
        raise JobDied(1, "", "")

    monkeypatch.setattr(rig.executor, "_run_here", die)
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=0))
    rig.write("k.py", IMPORTS + scale_kernel())
    with pytest.raises(ExceptionGroup) as raised:
        await rig.build()
    assert "is full; make room" in str(first_cause(raised.value))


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
