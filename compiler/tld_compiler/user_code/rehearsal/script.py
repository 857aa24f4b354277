"""Runs a file as a script, and then its tests, with every module of the user's rewritten."""

import argparse
import ast
import builtins
import contextlib
import importlib
import importlib.util
import random
import sys
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from types import ModuleType
from typing import Any

import numpy
import torch

from tld._source import addresses, outline
from tld._source.usage import is_test_code
from tld_compiler import pretend_gpu
from tld_compiler.user_code.importing.imports import Importer, show_as_source
from tld_compiler.user_code.reads.input_log import InputLog
from tld_compiler.user_code.rehearsal import rewriting, stub
from tld_compiler.user_code.rehearsal.cases import Case, RunPlan
from tld_compiler.user_code.rehearsal.stub import Stub
from tld_compiler.user_code.rehearsal.supervisor import Supervisor

# By module: text in a script that shows that it may call the module's `main`
_TEST_RUNNERS = {"pytest": (b"pytest", b"testing.main"), "unittest": (b"unittest",)}


def run(log: InputLog, supervisor: Supervisor, plan: RunPlan) -> None:
    """Runs the parts of the program's file that `plan` asks for. Failures go to the supervisor."""
    program = log.program

    def run_module(module: ModuleType, source: bytes, path: str) -> None:
        is_own = path == program.file
        in_library = not (is_own or is_test_code(path, program.file))
        make = partial(rewriting.compile_for_rehearsal, source, path, in_library)
        code = log.code.get(f"rehearsal {in_library}", path, source, make)
        imports = 0 if is_own else 1
        supervisor.imports_running += imports
        try:
            exec(code, vars(module))
        finally:
            supervisor.imports_running -= imports

    _patch_torch(program.source)
    pretend_gpu.for_rehearsal(supervisor.count_operation, supervisor.note_fault)
    stub.watch_calls(pretend_gpu.note_code_not_run)
    show_as_source(program.file, program.source)
    setattr(builtins, rewriting.SUPERVISOR, supervisor)
    Importer(log, run_module).install()
    main = sys.modules["__main__"] = ModuleType("__main__")
    main.__file__ = program.file
    is_package = program.file.endswith("/__init__.py")
    main.__package__ = program.module if is_package else program.module.rpartition(".")[0]
    has_tests = bool(_tests_in(program.file, program.source))
    has_pytest = has_tests and importlib.util.find_spec("pytest") is not None
    run_pytest = importlib.import_module("pytest").main if has_pytest else None
    _patch_standard_library(program.source)
    # Without a `__main__` block, pytest's import does all that running the file would.
    if plan.wants_script() and (not has_pytest or b"__main__" in program.source):
        _attempt(supervisor, partial(run_module, main, program.source, program.file))
    files = plan.test_files() if has_tests else []
    if files and run_pytest:
        from tld_compiler.user_code.rehearsal.pytest_plugin import run_tests

        _attempt(supervisor, partial(run_tests, run_pytest, files, supervisor, plan))
    elif files:
        cases = [case for file in files for case in _tests_in(file, Path(file).read_bytes())]
        plan.run_cases(
            cases, lambda case: _attempt(supervisor, partial(_call_without_pytest, case))
        )


def _tests_in(file: str, source: bytes) -> list[Case]:
    names = (getattr(node, "name", "") for node in ast.parse(source).body if outline.is_test(node))
    return [Case(file, name, name, is_uncertain=False) for name in names]


def _call_without_pytest(case: Case) -> None:
    """Calls a test function directly, which works if it takes no arguments."""
    getattr(importlib.import_module(addresses.module_of(case.file).name), case.test)()


def _attempt(supervisor: Supervisor, work: Callable[[], object]) -> None:
    """Calls `work`, and reports any exception other than a successful exit."""
    try:
        work()
    except BaseException as error:
        if not isinstance(error, SystemExit) or error.code:
            supervisor.on_failure(error)


def _patch_torch(source: bytes) -> None:
    """Seeds the random numbers, and drops the checks and the profiling of made-up results."""
    for check in ("assert_close", "assert_allclose"):
        setattr(torch.testing, check, lambda *_, **__: None)
    vars(torch.profiler).update(profile=Stub())
    vars(torch.library).update(opcheck=lambda op, args, kwargs=None, **_: op(*args, **kwargs or {}))
    torch.default_generator.manual_seed(0)
    if b"random" in source:
        numpy.random.seed(0)


def _patch_standard_library(source: bytes) -> None:
    """Seeds `random`, and keeps a script from sleeping, lacking options or running its tests."""
    random.seed(0)
    time.sleep = lambda _: None
    _forgive_required_arguments()
    # The tests are run afterwards, and only as many as are needed.
    for runner, signs in _TEST_RUNNERS.items():
        if any(sign in source for sign in signs) and b"main" in source:
            with contextlib.suppress(ImportError):
                vars(importlib.import_module(runner))["main"] = lambda *_, **__: 0


def _forgive_required_arguments() -> None:
    """Gives each required command-line argument its first choice, or else a stub."""
    parse = argparse.ArgumentParser.parse_known_args

    def parse_leniently(parser: argparse.ArgumentParser, *args: Any, **kwargs: Any) -> Any:
        for action in parser._actions:
            if action.required:
                action.required = False
                action.default = next(iter(action.choices or ()), Stub())
        return parse(parser, *args, **kwargs)

    argparse.ArgumentParser.parse_known_args = parse_leniently  # type: ignore[method-assign,assignment]
