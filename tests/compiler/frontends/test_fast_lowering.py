"""Under the daemon, fast lowering gives the same CUDA as stock lowering."""

import contextlib
import os
import re
import signal
import sys
from concurrent.futures import ThreadPoolExecutor

from harness import REPOSITORY, wait_until

ATTENTION = (REPOSITORY / "examples/flash_attention.py").read_text()


def test_a_kernel_gets_stocks_cuda_and_z3s_answers_outlast_the_daemon(own_tilelang):
    workspace = own_tilelang
    workspace.write("kernel.py", ATTENTION)
    without_tvm = f'python.tvm = "{os.path.realpath(sys.executable)}"\n'  # `doctor` would import it
    workspace.write("tld.toml", without_tvm)

    def cuda():
        source = workspace.here("inspect", "kernel.py", "--stage", "cuda").stdout
        for entry in workspace.home.glob("store/v1/lowering/*"):
            entry.unlink()
        report = workspace.here("doctor", status=None).stdout
        return re.sub(r"workspace_\d+", "workspace", source), "z3 memo    on" in report

    def queries():
        pattern = r"(\d+) witnessed, \d+ remembered, (\d+) asked of Z3"
        found = re.findall(pattern, workspace.here("logs").stdout)
        return [(int(witnessed) > 100, int(asked) > 0) for witnessed, asked in found]

    source, is_on = cuda()
    assert is_on and "__global__" in source
    workspace.stop()
    assert cuda() == (source, True)
    workspace.write("tld.toml", without_tvm + "z3-memo = false")
    assert cuda() == (source, False)
    assert queries() == [(True, True), (True, False)]


def test_a_fast_lowering_that_dies_is_done_again_with_plain_z3(workspace):
    def end_a_lowering():
        for step in workspace.home.glob("**/[0-9]*/step"):
            with contextlib.suppress(OSError):
                if step.read_text().startswith("tl.L"):
                    os.kill(int(step.parent.name), signal.SIGTERM)
                    return True
        return checking.done()

    def retries():
        return workspace.here("logs").stdout.count("lowering again with plain Z3")

    workspace.write("kernel.py", ATTENTION)
    before = retries()
    for heads in range(1000, 1010):  # a lowering may be over before it is caught
        arguments = ["--arg", f"heads={heads}"]
        with ThreadPoolExecutor() as pool:
            checking = pool.submit(workspace.here, "check", "kernel.py", *arguments)
            wait_until(end_a_lowering, "a lowering has been ended")
        assert "checked" in checking.result().stdout
        if retries() > before:
            break
    assert retries() == before + 1
