"""Builds and times the two sides of a comparison. A revision is unpacked in tld's own cache."""

import json
import os
import shutil
import subprocess
import sys
import tempfile
from typing import Any, NamedTuple

import tld
import tld_compiler
from tld import _home, _paths
from tld._cli import build
from tld._errors import ToolchainFault, UsageError
from tld._protocol.model import KernelReport, Stage
from tld._protocol.requests import Build, Report, Selection

_KEPT_REVISIONS = 4


class Side(NamedTuple):
    """One version of the project: the work tree, a revision, or either with another interpreter."""

    title: str
    selections: list[Selection]  # one for each target
    python: str = ""
    root: str = ""  # of the repository, for a revision
    copy: str = ""  # the folder in which that revision is unpacked

    def build(self, stage: str | None) -> Report:
        """Builds this side, and returns a report whose paths are those of the work tree."""
        settings = {"python": json.dumps({"tilelang": self.python})} if self.python else {}
        requests = [
            Build(
                selection,
                Stage.LINK,
                settings,
                dry_runs=True,
                stage=stage or "",
                takes_all_calls=True,
                originals={self.copy: self.root} if self.copy else {},
            )
            for selection in self.selections
            if selection.places
        ]
        report = build.run(requests, f"Building {self.title}")
        if not self.copy:
            return report

        def moved(text: str) -> str:
            return text.replace(self.copy, self.root)

        kernels = [
            one._replace(file=moved(one.file), error=one.error and moved(one.error))
            for one in report.kernels
        ]
        found = [
            one._replace(file=moved(one.file), message=moved(one.message))
            for one in report.diagnostics
        ]
        return Report(kernels, found, report.texts)

    def time(self, report: KernelReport, chosen: dict[str, Any]) -> float | None:
        """Returns a kernel's median time.

        It starts `tld bench`, since two TileLangs cannot share a process.
        """
        command = [self.python or sys.executable, "-P", "-m", "tld", "bench", "--json"]
        command += [f"{_moved(report.file, self.root, self.copy)}:{report.name}"]
        command += [f"--target={report.target}", *(f"--arg={one}" for one in chosen["arg"])]
        command += [f"--pass-config={one}" for one in chosen["pass_config"]]
        context = self.selections[0].context
        folders = [context.environ.get("PYTHONPATH", "")]
        if self.python:
            homes = (os.path.dirname(package.__path__[0]) for package in (tld, tld_compiler))
            folders += [home for home in homes if not _paths.is_installed(home)]
        environ = context.environ | {"PYTHONPATH": ":".join(filter(None, folders))}
        done = subprocess.run(
            command, cwd=context.cwd, env=environ, capture_output=True, text=True, check=False
        )
        if not done.stdout:
            why = done.stderr.strip().rpartition("\n")[2].removeprefix("error: ")
            raise ToolchainFault(f"cannot time {self.title}: {why}")
        timed = json.loads(done.stdout)["kernels"]
        return next((one["median_ms"] for one in timed if one["args"] == report.args), None)


def at_revision(present: Side, revision: str) -> Side:
    """Returns the side that has the same kernels as `present`, at a git revision."""
    cwd = present.selections[0].context.cwd
    outside = "tld diff compares with a git revision, but this folder is in no repository"
    root = _git(cwd, outside, "rev-parse", "--show-toplevel")
    named = ("rev-parse", "--verify", "--end-of-options", f"{revision}^{{commit}}")
    commit = _git(root, f"no such revision: {revision}", *named)
    copy = _unpacked(root, commit)
    os.makedirs(_moved(cwd, root, copy), exist_ok=True)
    selections = [_in_copy(selection, root, copy) for selection in present.selections]
    return Side(revision, selections, root=root, copy=copy)


def _in_copy(selection: Selection, root: str, copy: str) -> Selection:
    """Moves a selection into a revision's copy, without the places that the revision lacks."""
    context, places = selection.context, []
    for place in selection.places:
        path = _paths.absolute(os.path.join(context.cwd, place))
        if not _paths.is_within(path, root):  # git names the repository by its real path
            path = os.path.realpath(path)
        file, _, name = path.rpartition(":")
        if not os.path.exists(path) and not os.path.exists(file):
            places.append(place)  # a module's address
        elif not _paths.is_within(path, root):
            raise UsageError(f"{place} is outside the repository {root}")
        elif os.path.exists(moved := _moved(path, root, copy)) or _defines(
            _moved(file, root, copy), name
        ):
            places.append(moved)

    def relocated(folders: list[str]) -> list[str]:
        """Moves folders into the copy, except those it lacks, such as a virtual environment."""
        moved = ((folder, _moved(folder, root, copy)) for folder in folders)
        return [new if os.path.isdir(new) else old for old, new in moved]

    search_path = relocated(context.search_path)
    # An editable install must not lead back to the work tree.
    own = [folder for folder in search_path if _paths.is_within(folder, copy)]
    environ = dict(context.environ)
    if "PYTHONPATH" in environ:
        environ["PYTHONPATH"] = ":".join(relocated(environ["PYTHONPATH"].split(":")))
    context = context._replace(
        cwd=_moved(context.cwd, root, copy),
        environ=environ,
        search_path=list(dict.fromkeys([*own, *search_path])),
    )
    return selection._replace(context=context, places=places)


def _defines(path: str, name: str) -> bool:
    if not os.path.isfile(path):
        return False
    with open(path, "rb") as file:
        return name.rpartition(".")[2].encode() in file.read()


def _moved(path: str, source: str, target: str) -> str:
    return target + path[len(source) :] if source and _paths.is_within(path, source) else path


def _unpacked(root: str, commit: str) -> str:
    """Returns a folder with a commit's files. A private index leaves the repository's alone."""
    revisions = f"{_home.current().cache}/revisions"
    os.makedirs(revisions, exist_ok=True)
    copy = os.path.realpath(f"{revisions}/{commit}")
    if not os.path.isdir(copy):
        with tempfile.TemporaryDirectory(dir=revisions, prefix=".") as scratch:
            failure = f"git cannot check out {commit}"
            index = {"GIT_INDEX_FILE": f"{scratch}/index"}
            _git(root, failure, "read-tree", commit, environ=index)
            _git(
                root, failure, "checkout-index", "--all", f"--prefix={scratch}/tree/", environ=index
            )
            os.makedirs(f"{scratch}/tree/.git", exist_ok=True)  # which marks a project's root
            if not os.path.isdir(copy):
                os.rename(f"{scratch}/tree", copy)
    os.utime(copy)
    kept = (entry for entry in os.scandir(revisions) if not entry.name.startswith("."))
    for old in sorted(kept, key=lambda entry: -entry.stat().st_mtime)[_KEPT_REVISIONS:]:
        shutil.rmtree(old.path, ignore_errors=True)
    return copy


def _git(cwd: str, failure: str, *arguments: str, environ: dict[str, str] | None = None) -> str:
    """Runs git and returns its output. If git fails, raises UsageError with `failure`."""
    try:
        done = subprocess.run(
            ["git", *arguments],
            cwd=cwd,
            env={**os.environ, **(environ or {})},
            capture_output=True,
            check=False,
        )
    except FileNotFoundError:
        raise ToolchainFault("tld diff needs git, which is not on PATH") from None
    if done.returncode != 0:
        raise UsageError(failure)
    return os.fsdecode(done.stdout).strip()
