"""The wheel works when it is installed in a venv of its own, outside the checkout."""

import site
import sys
import zipfile
from pathlib import Path

import pytest

from harness import IMPORTS, REPOSITORY, scale_kernel


@pytest.mark.slow
def test_the_wheel_does_the_main_job_and_notices_being_overwritten(own_workspace, tmp_path):
    workspace, venv = own_workspace, tmp_path / "venv"
    workspace.run([sys.executable, "-m", "build", "--wheel", "--outdir", tmp_path, REPOSITORY])
    (wheel,) = tmp_path.glob("*.whl")
    tops = {name.partition("/")[0] for name in zipfile.ZipFile(wheel).namelist()}
    assert {top for top in tops if "dist-info" not in top} == {
        "tld",
        "tld_compiler",
        "tld_lsp",
        "_tld_command.py",
    }

    environ = dict(workspace.environ)
    workspace.environ.pop("PYTHONPATH", None)
    workspace.run([sys.executable, "-m", "venv", "--without-pip", venv])
    pip = [sys.executable, "-m", "pip", "--python", venv / "bin/python"]
    workspace.run([*pip, "install", "--no-deps", "--no-compile", wheel])
    # The dependencies are gigabytes, so they are borrowed. The checkout does not come with them.
    (packages,) = venv.glob("lib/*/site-packages")
    (packages / "borrowed.pth").write_text("\n".join(site.getsitepackages()))
    workspace.write("kernel.py", IMPORTS + scale_kernel(factor=3))
    tld = venv / "bin/tld"

    assert "1 built" in workspace.run([tld, "build", "--target", "sm_90a"]).stdout
    check = """if True:
        import torch, tld
        x = torch.ones(256)
        assert torch.equal(tld.load("kernel.py", target="c")()(x), x * 3)
        print(tld.__file__)
    """
    installed = Path(workspace.run([venv / "bin/python", "-c", check]).stdout.strip())
    assert installed.is_relative_to(packages)

    workspace.run([tld, "stop"])
    installed.write_text('"""Top-level domains."""\n__all__ = ("get_tld",)')
    assert "pip uninstall tld" in workspace.run([tld, "status"], status=3).stderr
    installed.unlink()
    assert "pip uninstall tld" in workspace.run([tld, "status"], status=3).stderr
    workspace.environ.update(environ)
