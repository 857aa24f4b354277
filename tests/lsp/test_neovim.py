"""The plugin works in a real headless Neovim."""

import os
import sys

from harness import REPOSITORY
from lsp_harness import GEMM

PLUGIN = REPOSITORY / "editors/nvim"


def test_a_session_in_neovim(workspace, tmp_path):
    workspace.write("tld.toml", 'target = "sm_90a"')
    workspace.write("gemm.py", GEMM)
    programs = [os.path.dirname(sys.executable), f"{REPOSITORY}/.tools/bin", os.environ["PATH"]]
    environ = {f"XDG_{kind}_HOME": str(tmp_path / kind) for kind in ("CACHE", "DATA", "STATE")}
    done = workspace.run(
        [
            *("nvim", "--clean", "--headless", "-n", "gemm.py"),
            *("--cmd", "lua vim.opt.runtimepath:prepend(vim.env.PLUGIN)"),
            *("-c", "lua vim.schedule(loadfile(vim.env.PLUGIN .. '/test/session.lua'))"),
        ],
        env=environ | {"PATH": ":".join(programs), "PLUGIN": str(PLUGIN)},
    )
    assert done.stdout == "passed"
    assert "rror" not in done.stderr, done.stderr
