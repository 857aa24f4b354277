"""A job is ended when it stalls, and is left alone and reported on while it makes progress."""

import asyncio
import signal
import sys

from rig import until
from tld._daemon.execution.job_watch import JobWatch
from tld._settings import Settings

STALL_SECONDS = 0.2


async def exit_status_under_watch(code):
    worker = await asyncio.create_subprocess_exec(sys.executable, "-c", code)
    watch = JobWatch(Settings("", timeout=STALL_SECONDS), lambda *_: None)
    enforcing = asyncio.create_task(watch.enforce_limits(worker.pid))
    try:
        return await worker.wait()
    finally:
        enforcing.cancel()


async def test_a_job_that_waits_for_ever_is_ended():
    assert await exit_status_under_watch("import signal; signal.pause()") == -signal.SIGALRM


async def test_a_job_that_computes_for_longer_than_a_stall_is_not_ended():
    code = f"import time\nwhile time.process_time() < {4 * STALL_SECONDS}: pass"
    assert await exit_status_under_watch(code) == 0


async def test_a_long_job_reports_its_pass_and_its_time(tmp_path):
    (tmp_path / "step").write_text("tl.LayoutInference".ljust(80))
    steps = []
    watch = JobWatch(Settings(""), lambda *step: steps.append(step))
    reporting = asyncio.create_task(watch.report_steps(str(tmp_path)))
    await until(lambda: steps, "a step is reported")
    reporting.cancel()
    name, seconds = steps[0]
    assert name == "tl.LayoutInference" and seconds > 0
