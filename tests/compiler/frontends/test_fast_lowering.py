"""Under the daemon, fast lowering gives the same CUDA as stock lowering."""

import os
import re
import sys

from harness import REPOSITORY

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
