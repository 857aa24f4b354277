"""The builder shares, repeats, refuses and reports work. The executor is scripted."""

import asyncio

import pytest

from harness import IMPORTS, line_of, scale_kernel
from rig import until
from tld._daemon.base.background import first_cause
from tld._daemon.execution.toolchains import ToolchainChanged
from tld._errors import UsageError
from tld._protocol import jobs
from tld._protocol.dropin import KernelFunction, Provide
from tld._protocol.model import Specialization
from tld._protocol.remote import Notice
from tld._protocol.requests import Explain, GetStatus, Inspect, Progress, Selection


def started(rig, kind):
    return [job for job in rig.executor.jobs if isinstance(job, kind)]


def doing(statement, name):
    return scale_kernel(name).replace("    @T.prim_func", f"    {statement}\n    @T.prim_func")


async def test_a_files_kernels_share_one_import_and_equal_requests_one_build(rig):
    rig.write("k.py", IMPORTS + scale_kernel("one") + scale_kernel("two"))
    reports = await asyncio.gather(*(rig.build("k.py") for _ in range(8)))
    assert [len(job.tasks) for job in started(rig, jobs.Elaborate)] == [2]
    assert (rig.counters["lowerings"], rig.counters["device_compiles"]) == (2, 2)
    assert len({tuple(kernel.key for kernel in report.kernels) for report in reports}) == 1


async def test_a_lowering_announces_what_its_own_kernel_last_compiled(rig):
    rig.write("k.py", IMPORTS + scale_kernel("one", "2") + scale_kernel("two", "3"))
    await rig.build("k.py:one")
    await rig.build("k.py:two")
    await rig.build("k.py")
    assert rig.executor.anticipated == []
    rig.edit("k.py", "* 2", "* 5")
    await rig.build("k.py")
    assert rig.executor.anticipated == [started(rig, jobs.Compile)[0].device.source]


async def test_kernels_that_wait_for_a_core_reuse_the_host_code_compiled_meanwhile(rig):
    rig.write("tld.toml", "jobs = 1")
    rig.write("k.py", IMPORTS + "".join(map(scale_kernel, ("one", "two", "three", "four"))))
    await rig.build("k.py")
    reused = [job.host_object is not None for job in started(rig, jobs.Compile)]
    assert reused == [False, True, True, True]


async def test_a_job_goes_on_for_those_who_still_wait_and_ends_with_the_last(rig):
    rig.write("k.py", IMPORTS + scale_kernel("one") + scale_kernel("two"))
    rig.executor.gate.clear()
    both = rig.build("k.py")
    await until(lambda: rig.executor.running, "the job runs")
    second = rig.build("k.py:two")
    await rig.ask(GetStatus())
    both.cancel()
    rig.executor.gate.set()
    assert [kernel.status for kernel in (await second).kernels] == ["built"]

    rig.executor.gate.clear()
    alone = rig.build("k.py", n="512")
    await until(lambda: rig.executor.running, "the job runs")
    alone.cancel()
    await until(lambda: not rig.executor.running, "the job ends")


async def test_a_module_that_changes_during_a_build_is_not_served_stale(rig):
    rig.write("factor.py", "FACTOR = 2")
    rig.write("k.py", IMPORTS + "from factor import FACTOR" + scale_kernel(factor="FACTOR"))
    request = Inspect(Selection(rig.context, ["k.py"]), "tir")
    rig.executor.gate.clear()
    early = rig.ask(request)
    await until(lambda: rig.executor.jobs, "the module has been read")
    rig.write("factor.py", "FACTOR = 3")
    late = rig.ask(request)
    await rig.ask(GetStatus())
    rig.executor.gate.set()
    assert "* 2" in (await early).text
    assert "* 3" in (await late).text


@pytest.mark.parametrize(("fault", "code"), [("crash()", "crash"), ("hang()", "timeout")])
async def test_a_death_fails_one_kernel_and_is_not_stored(rig, fault, code):
    rig.write("k.py", IMPORTS + scale_kernel("one") + doing(fault, "bad") + scale_kernel("two"))
    for expected in ("built", "cached"):
        report = await rig.build()
        assert [kernel.status for kernel in report.kernels] == [expected, "failed", expected]
        assert [(found.kernel, found.code) for found in report.diagnostics] == [("bad", code)]
    assert [task.kernel for task in started(rig, jobs.Elaborate)[-1].tasks] == ["bad"]


@pytest.mark.parametrize(
    ("call", "code"), [("T.lowering_error()", "lowering"), ("T.device_error()", "device-compile")]
)
async def test_a_later_stages_error_follows_its_line(rig, call, code):
    path = rig.write("k.py", IMPORTS + scale_kernel(factor=call))
    for _ in range(2):
        (found,) = (await rig.build()).diagnostics
        assert (found.code, found.line) == (code, line_of(path, call))
        rig.edit("k.py", "import", "# a comment\nimport")
    assert rig.counters["lowerings"] == 1


async def test_too_many_specializations_are_refused_before_they_are_run(rig):
    sweeps = "# tld: n=sweep(*range(1, 4001))\n# tld: n=sweep(*range(4001, 8001))"
    rig.write("k.py", IMPORTS + sweeps + scale_kernel()[1:])
    with pytest.raises(ExceptionGroup) as raised:
        await rig.build()
    assert isinstance(first_cause(raised.value), UsageError)
    assert "more than 4096 specializations" in str(first_cause(raised.value))
    assert rig.counters["lowerings"] == 0


async def test_a_build_begins_again_when_the_toolchain_changes_under_it(rig, monkeypatch):
    run, changes = rig.executor.run, [ToolchainChanged("upgraded")]

    async def run_or_change(scope, toolchain, job, *rest, **named):
        if changes and isinstance(job, jobs.Lower):
            raise changes.pop()
        await run(scope, toolchain, job, *rest, **named)

    monkeypatch.setattr(rig.executor, "run", run_or_change)
    rig.write("k.py", IMPORTS + scale_kernel())
    assert [kernel.status for kernel in (await rig.build()).kernels] == ["built"]
    assert changes == []


async def test_explain_knows_of_a_build_that_a_running_program_asked_for(rig):
    path = rig.write("k.py", IMPORTS + scale_kernel(factor=2))
    unit = jobs.Unit("main", b"", "the program's", "y = x * 7", "sm_90a")
    function = KernelFunction(
        str(path), "scale", 5, {"n": "256"}, Specialization("recorded", {"n": "256"})
    )
    assert (await rig.ask(Provide(rig.context, function, unit, []))).library
    explained = await rig.ask(Explain(Selection(rig.context, ["k.py"])))
    assert "-y = x * 7" in explained.text


async def test_a_misspelt_code_names_the_nearest_and_stops_nothing(rig):
    rig.write("tld.toml", 'ignore = ["data_race"]')
    rig.write("k.py", IMPORTS + scale_kernel(factor="T.race()"))
    assert [found.code for found in (await rig.build()).diagnostics] == ["data-race"]
    (notice,) = rig.received(Notice)
    assert notice.message.endswith("unknown code `data_race`; did you mean `data-race`?")


async def test_status_reports_background_work_that_died(rig, caplog):
    async def fail():
        raise KeyError("lost")

    rig.daemon.background.start(fail())
    (failure,) = (await rig.ask(GetStatus(wait=True))).failures
    assert "KeyError('lost')" in failure and "Traceback" in caplog.text


async def test_a_large_file_is_parsed_while_others_are_answered(rig):
    rig.write("k.py", IMPORTS + scale_kernel())
    rig.write("big.py", IMPORTS + scale_kernel() + f"TABLE = [{'1,' * 150_000}](")
    big, small = rig.build("big.py"), rig.build("k.py")
    await small
    assert not big.done()
    assert [found.code for found in (await big).diagnostics] == ["syntax"]


async def test_an_error_is_sent_before_the_report(rig):
    path = rig.write("k.py", IMPORTS + scale_kernel(factor="T.lowering_error()"))
    await rig.build("k.py")
    errors = {(one.code, one.line) for sent in rig.received(Progress) for one in sent.errors}
    assert errors == {("lowering", line_of(path, "T.lowering_error()"))}
