"""Follows docs/tutorial.md: writes its files, makes its edits, and runs its commands."""

import re
import shlex
import subprocess
import sys

from harness import REPOSITORY, TLD

PROGRAMS = {"tld": TLD, "python": [sys.executable]}


def side_of(diff, sign):
    return "\n".join(line[1:] for line in diff.splitlines() if line.startswith(sign))


def expect(workspace, command, lines):
    """Each line begins one of the output, in that order. `tld watch` never ends by itself."""
    program, *arguments = shlex.split(command)
    environ = {"TLD_TARGET": "sm_90a"}
    with workspace.start(PROGRAMS[program] + arguments, environ, stderr=subprocess.STDOUT) as run:
        try:
            for line in lines:
                assert any(printed.startswith(line) for printed in run.stdout), (command, line)
        finally:
            run.kill()


def test_each_command_prints_what_the_tutorial_shows(workspace):
    page, commands = (REPOSITORY / "docs" / "tutorial.md").read_text(), 0
    for kind, text in re.findall(r"(?ms)^```(\w+)\n(.*?)^```", page):
        first, *rest = text.splitlines()
        if kind == "python":
            workspace.write(first.removeprefix("# "), text)
        elif kind == "diff":
            workspace.edit("ops.py", side_of(text, "-"), side_of(text, "+"))
        else:
            expect(workspace, first.removeprefix("$ "), rest)
            commands += 1
    assert commands == 6
