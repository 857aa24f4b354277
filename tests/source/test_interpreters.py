"""The client's interpreter decides what a module's name means, and what Python is."""

import subprocess
import sys

import pytest

from harness import IMPORTS, REPOSITORY, scale_kernel
from tld._protocol.requests import Resolve, Resolved

NEWER_PYTHON = REPOSITORY / ".tools/python/bin/python"
# As setuptools writes for an editable install: the checkout is on no path.
FINDER = """
import importlib.util, sys

class Finder:
    def find_spec(name, *_):
        if name == "mylib":
            return importlib.util.spec_from_file_location(name, {init!r})

sys.meta_path.append(Finder)
"""


async def test_each_venv_gets_its_own_editable_checkout(rig, tmp_path):
    for name in ("first", "second"):
        venv = tmp_path / f"{name}-venv"
        subprocess.run([sys.executable, "-m", "venv", "--without-pip", venv], check=True)
        (packages,) = venv.glob("lib/*/site-packages")
        init = rig.write(tmp_path / name / "mylib/__init__.py", "raise SystemExit")
        kernels = rig.write(init.with_name("ops.py"), IMPORTS + scale_kernel())
        rig.write(packages / "editable_finder.py", FINDER.format(init=str(init)))
        rig.write(packages / "editable.pth", "import editable_finder")
        context = rig.context._replace(python=str(venv / "bin/python"))
        assert (await rig.ask(Resolve(context, "mylib.ops:scale"))).file == str(kernels)


@pytest.mark.slow
async def test_a_newer_grammar_than_the_daemons_is_understood(rig):
    path = rig.write("k.py", IMPORTS + "type Size[T = int] = T" + scale_kernel())
    context = rig.context._replace(python=str(NEWER_PYTHON))
    assert await rig.ask(Resolve(context, "k.py")) == Resolved(str(path), "scale", True)
